"""Starting, monitoring and restarting the worker processes of a session."""
