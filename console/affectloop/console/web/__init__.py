"""The operator's console: an HTTP server and a page that display a session and send commands to it."""
