"""Benchmarks that compare affectloop with a baseline in the same run. `python -m benchmarks` runs them all."""
