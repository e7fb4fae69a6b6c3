"""SNIRF: the reader, and the writer that the BIDS export and the simulator use."""
