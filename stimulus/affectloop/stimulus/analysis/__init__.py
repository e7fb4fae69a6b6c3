"""The gaze analysis of Fan et al. (2018), which tests whether emotional objects attract more fixations."""
