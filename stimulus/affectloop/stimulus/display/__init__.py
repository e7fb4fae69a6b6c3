"""The participant's window in PsychoPy, with its keyboard and the eye tracker's calibration screen."""
