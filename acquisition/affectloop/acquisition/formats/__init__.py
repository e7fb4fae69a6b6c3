"""Readers and writers of recording files. `registry` selects the reader for a path."""
