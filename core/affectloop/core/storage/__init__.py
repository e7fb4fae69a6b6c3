"""Writing a session's files so that they survive a killed process and a directory that cannot be written."""
