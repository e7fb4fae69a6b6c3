"""Constants of the valence scale of -1 to 1. They are apart from `norms` so that a search imports no table reader."""

NEUTRAL_VALENCE_THRESHOLD = 0.25  # a smaller absolute valence is neutral: 4 to 6 on the IAPS scale
