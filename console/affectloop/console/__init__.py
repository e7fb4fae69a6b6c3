"""The command line, the operator's console, and the workflows that connect the other parts."""
