"""Reading tables and text as users save them, and writing files atomically."""
