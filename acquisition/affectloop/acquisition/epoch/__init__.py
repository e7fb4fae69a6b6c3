"""The per-epoch chain and channel quality, computed from the stored optical density up to a trial's end.

No sample after the trial's end is used, so the result does not depend on when it is computed.
"""
