"""Normalisation of participant ids, so that different spellings of one id compare equal."""

import functools
import re
import unicodedata

_BIDS_PREFIX = re.compile(r"^sub(ject)?([-_ ](?=.)|(?=\d))")
_LEADING_ZEROS = re.compile(r"^0+(?=\d)")


@functools.lru_cache(maxsize=100_000)
def normalize_participant_id(participant_id: str) -> str:
    """Return the canonical form of `participant_id`, for comparisons.

    Letter case, spacing and the Unicode composition of accents are ignored, and sub-007, Sub007 and 7 are one
    participant. P01 and P1 are two participants, as are Suban and An.
    """
    folded = unicodedata.normalize("NFD", participant_id).casefold()
    composed = unicodedata.normalize("NFC", folded)
    single_spaced = " ".join(composed.split())
    unprefixed = _BIDS_PREFIX.sub("", single_spaced)
    return _LEADING_ZEROS.sub("", unprefixed)
