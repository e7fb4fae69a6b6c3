"""Lab Streaming Layer: finding streams, reading their inlets, and publishing or playing streams on outlets."""
