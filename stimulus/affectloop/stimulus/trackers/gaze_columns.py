"""Selection of the screen-mapped columns of a gaze stream, and their conversion to pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from affectloop.core.array_types import Float64Array
from affectloop.core.config.settings import TrackerSettings
from affectloop.core.errors import StimulusError

_TOBII_PAIRS = (("left_x", "left_y"), ("right_x", "right_y"))  # fractions of the screen from the top left
_SCENE_CAMERA_LABELS = ("norm_pos_x", "norm_pos_y")
_MIN_CONFIDENCE = 0.6  # Pupil Labs' recommendation
_MAX_LISTED_LABEL_COUNT = 12


@dataclass(frozen=True)
class GazeColumns:
    """The indices of each eye's x and y column, their units as in `tracker.units`, and a confidence column's index."""

    index_pairs: list[list[int]]
    units: str
    confidence_index: int | None

    def convert_to_pixels(self, values: Float64Array, screen_size_px: tuple[int, int]) -> Float64Array:
        """Return the mean of the detected eyes in `values`, shape (sample, column).

        The result has the shape (sample, 2), in pixels from the top left, and is NaN where no eye was detected.
        """
        eye_positions = values[:, self.index_pairs]
        is_detected = np.isfinite(eye_positions).all(axis=2, keepdims=True)
        if self.confidence_index is not None:
            is_detected[values[:, self.confidence_index] < _MIN_CONFIDENCE] = False
        with np.errstate(invalid="ignore"):
            position_sums = np.where(is_detected, eye_positions, 0).sum(axis=1)
            positions: Float64Array = position_sums / is_detected.sum(axis=1)
        if self.units == "fraction_up":
            positions[:, 1] = 1 - positions[:, 1]
        return positions if self.units == "pixels" else positions * screen_size_px


def select_gaze_columns(labels: Sequence[str], column_count: int, settings: TrackerSettings) -> GazeColumns:
    """Return the columns that `settings` name, or else Tobii's.

    Parameters
    ----------
    labels
        The stream's column labels. A stream may have fewer labels than columns.
    column_count
        The stream's number of columns.
    settings
        `tracker.columns` and `tracker.units`.

    Raises
    ------
    StimulusError
        If the stream lacks them, or they are not screen coordinates.
    """
    labels = [label.casefold() for label in labels]
    name_pairs = [settings.columns] if settings.columns else _TOBII_PAIRS
    index_pairs = [_find_indices(pair, labels, column_count) for pair in name_pairs]
    index_pairs = [pair for pair in index_pairs if len(pair) == 2]
    selected_labels = {labels[index] for pair in index_pairs for index in pair if index < len(labels)}
    relevant_labels = selected_labels if index_pairs else set(labels)
    if relevant_labels.intersection(_SCENE_CAMERA_LABELS):
        raise StimulusError(
            "The gaze stream's norm_pos_x and norm_pos_y are positions in Pupil's scene camera, not on the screen. "
            "Publish gaze that is mapped to the screen, as by Pupil's Surface Tracker, under other labels, and set "
            "tracker.columns and tracker.units in lab.toml."
        )
    if not index_pairs:
        expected_names = " and ".join(str(name) for name in name_pairs[0])
        listed_labels = ", ".join(labels[:_MAX_LISTED_LABEL_COUNT]) or "missing"
        raise StimulusError(
            f"The gaze stream has no columns {expected_names}, but {column_count} with the labels {listed_labels}. "
            "Set tracker.columns and tracker.units in lab.toml to its screen coordinates."
        )
    is_tobii = any(selected_labels.issuperset(pair) for pair in _TOBII_PAIRS)
    default_units = "fraction" if is_tobii else "fraction_up"
    confidence_index = labels.index("confidence") if "confidence" in labels else None
    return GazeColumns(index_pairs, settings.units or default_units, confidence_index)


def _find_indices(names: Sequence[str | int], labels: list[str], column_count: int) -> list[int]:
    """Return the indices of those `names` that exist. An integer counts from 1."""
    indices = []
    for name in names:
        if isinstance(name, int) and 1 <= name <= column_count:
            indices.append(name - 1)
        elif isinstance(name, str) and name.casefold() in labels:
            indices.append(labels.index(name.casefold()))
    return indices
