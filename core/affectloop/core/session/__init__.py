"""A session's directory: session.json, the CSV tables, and feature tables."""
