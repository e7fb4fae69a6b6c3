"""The presenter's connection to a session: uploading markers and gaze, and receiving commands and images."""
