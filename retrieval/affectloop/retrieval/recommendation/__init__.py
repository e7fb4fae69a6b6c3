"""The closed loop: selecting the next image from each trial's outcome."""
