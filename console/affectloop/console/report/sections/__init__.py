"""The sections of a report. Each `build_*_section` function turns the sessions into a list of blocks."""
