"""The participant's side: paradigms, the display, eye trackers and the analysis of gaze."""
