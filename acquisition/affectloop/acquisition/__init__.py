"""From an LSL stream, a recording or the simulator to epochs and their features."""
