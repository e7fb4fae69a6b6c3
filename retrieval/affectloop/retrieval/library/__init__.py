"""The image library on disk: indexing image files into it, and reading snapshots of it."""
