"""Ranking a library's images for a query."""
