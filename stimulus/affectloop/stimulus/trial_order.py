"""Select the images that a participant sees, and their order, before the first trial."""

import hashlib
import itertools
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence

from affectloop.core.errors import ImageError
from affectloop.core.events import Arousal, Label, PlannedTrial
from affectloop.core.images.image_set import StimulusImage
from affectloop.core.images.valence_scale import NEUTRAL_VALENCE_THRESHOLD
from affectloop.stimulus.paradigm import Paradigm

_CONDITIONS: tuple[tuple[Label, Arousal], ...] = (
    ("positive", "high"),
    ("negative", "high"),
    ("negative", "low"),
    ("positive", "low"),
)


def derive_participant_seed(participant: str) -> int:
    """Return the default seed for the id `participant`, so that an order can be repeated without storing its seed."""
    digest = hashlib.sha256(participant.encode()).digest()
    return int.from_bytes(digest[:4])


def generate_trial_order(images: Sequence[StimulusImage], paradigm: Paradigm, seed: int) -> list[PlannedTrial]:
    """Select images at random, label them from their norms, and divide them into shuffled blocks.

    Parameters
    ----------
    images
        The candidates. Each is used at most once.
    paradigm
        Sets the number of images and of blocks, and whether the conditions are balanced.
    seed
        The same seed gives the same order with every version of every library.

    Returns
    -------
    planned_trials
        In the order of presentation. Block numbers count from 1.

    Raises
    ------
    ImageError
        If there are too few images, in total or of one condition.
    """
    candidates = _shuffle_trials(_assign_conditions(images), seed, salt="draw")
    if paradigm.balanced:
        candidates = _select_balanced_trials(candidates, paradigm.pictures)
    trial_count = paradigm.pictures or len(candidates)
    if not 0 < trial_count <= len(candidates):
        raise ImageError(
            f"The paradigm needs {trial_count or 'some'} images, and the set has {len(candidates)} usable ones. "
            "Add more."
        )
    planned_trials = []
    for block_index in range(paradigm.blocks):
        start_index = trial_count * block_index // paradigm.blocks
        stop_index = trial_count * (block_index + 1) // paradigm.blocks
        for trial in _shuffle_trials(candidates[start_index:stop_index], seed, salt="order"):
            planned_trials.append(PlannedTrial(trial.image, trial.label, trial.arousal, block=block_index + 1))
    return planned_trials


def _shuffle_trials(trials: Iterable[PlannedTrial], seed: int, salt: str) -> list[PlannedTrial]:
    """Sort `trials` by a hash, which unlike a random number generator does not depend on a library's version."""
    return sorted(trials, key=lambda trial: hashlib.sha256(f"{seed} {salt} {trial.image}".encode()).digest())


def _assign_conditions(images: Sequence[StimulusImage]) -> list[PlannedTrial]:
    """Label each image's valence and arousal from its norms.

    The arousal threshold is the median of the images that are not neutral. Both valences share it, because negative
    images tend to be more arousing than positive ones.
    """
    arousals = [image.arousal for image in images if _classify_valence(image) and image.arousal is not None]
    median_arousal = statistics.median(arousals) if arousals else 0.0
    return [
        PlannedTrial(image.name, _classify_valence(image), _classify_arousal(image, median_arousal)) for image in images
    ]


def _classify_valence(image: StimulusImage) -> Label | None:
    """Return the valence label of `image`, or None if it is neutral or has no norm."""
    if image.valence is None or abs(image.valence) < NEUTRAL_VALENCE_THRESHOLD:
        return None
    return "positive" if image.valence > 0 else "negative"


def _classify_arousal(image: StimulusImage, threshold: float) -> Arousal | None:
    """Return the arousal label of `image`, or None if it has no norm."""
    if image.arousal is None:
        return None
    return "high" if image.arousal > threshold else "low"


def _select_balanced_trials(candidates: list[PlannedTrial], trial_count: int) -> list[PlannedTrial]:
    """Select from the four conditions in rotation, so that every slice of the result is as balanced as it can be.

    A `trial_count` of 0 selects as many complete rotations as the smallest condition allows.
    """
    candidates_by_condition = {
        condition: [trial for trial in candidates if (trial.label, trial.arousal) == condition]
        for condition in _CONDITIONS
    }
    if not trial_count:
        smallest_count = min(len(trials) for trials in candidates_by_condition.values())
        trial_count = len(_CONDITIONS) * max(1, smallest_count)
    condition_sequence = list(itertools.islice(itertools.cycle(_CONDITIONS), trial_count))
    for (label, arousal), required_count in Counter(condition_sequence).items():
        available_count = len(candidates_by_condition[label, arousal])
        if available_count < required_count:
            raise ImageError(
                f"A balanced order needs {required_count} {label} images of {arousal} arousal, and the set has "
                f"{available_count}. Set stimulus.norms to ratings of both valence and arousal, add images, or "
                "lower `pictures` in the paradigm."
            )
    return [candidates_by_condition[condition].pop() for condition in condition_sequence]
