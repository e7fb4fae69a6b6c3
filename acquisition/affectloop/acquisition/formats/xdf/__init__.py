"""XDF: the recorder of a live session, and the reader of its own and of other recorders' files."""
