"""Mapping a stream's columns to a montage's channels, and checking that the values fit their labels."""
