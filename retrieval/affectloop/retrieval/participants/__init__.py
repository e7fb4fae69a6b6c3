"""Participants' decoded trials and gaze, as a library stores, selects and weights them."""
