"""Eye trackers: an EyeLink through pylink, a gaze stream on LSL, or the mouse."""
