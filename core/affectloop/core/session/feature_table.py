"""Each participant's labelled trials, which evaluation and calibration take, and reading them from a feature table."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from affectloop.core.array_types import BoolArray, Float64Array, IntArray
from affectloop.core.config.settings import SignalSettings, TrialSettings
from affectloop.core.errors import TableError
from affectloop.core.events import Arousal, Label
from affectloop.core.features import build_feature_names
from affectloop.core.io.text_table import TextTable, read_table
from affectloop.core.markers import MarkerParser, Onset
from affectloop.core.montage import Position
from affectloop.core.participant_id import normalize_participant_id


class Condition(NamedTuple):
    """A trial's experimental condition. `arousal` is None if the trial has no arousal label."""

    label: Label
    arousal: Arousal | None


class _TrialRow(NamedTuple):
    """A parsed row of a feature table. `sort_key` is its trial number, or its line number if the table has none."""

    sort_key: float
    condition_index: int
    features: list[float]


_LABELS: tuple[Label, ...] = ("negative", "positive")
AROUSAL_LEVELS: tuple[Arousal | None, ...] = ("low", "high", None)
# Model files store their counts and means in this order.
CONDITIONS = tuple(Condition(label, arousal) for arousal in AROUSAL_LEVELS for label in _LABELS)
CONDITION_COUNT = len(CONDITIONS)
_IS_POSITIVE: BoolArray = np.array([condition.label == "positive" for condition in CONDITIONS])
_FEATURE_COLUMN_PATTERN = re.compile(r"s(?P<source>\d{1,6})_d(?P<detector>\d{1,6})_w\d+")


def encode_condition(label: Label, arousal: Arousal | None) -> int:
    """Return the index in `CONDITIONS` of the condition with this `label` and `arousal`."""
    return CONDITIONS.index(Condition(label, arousal))


@dataclass(frozen=True)
class ParticipantTrials:
    """One participant's labelled trials, in time order.

    Attributes
    ----------
    channels
        The channel names.
    features : shape (trial, feature)
        The features in any unit, in the order of `build_feature_names(channels)`.
    condition_indices : shape (trial,)
        Each trial's index in `CONDITIONS`.
    signal
        The preprocessing settings with which the features were computed, if they are known.
    simulated
        Whether the data is simulated.
    positions_mm
        The positions of the channels' optodes, by labels such as "S1" and "D1". Empty if they are unknown.
    """

    id: str
    channels: tuple[str, ...]
    features: Float64Array
    condition_indices: IntArray
    signal: SignalSettings | None = None
    simulated: bool = False
    positions_mm: dict[str, Position] = field(default_factory=dict)

    @property
    def is_positive(self) -> BoolArray:
        """Whether each trial's label is positive, shape (trial,)."""
        return _IS_POSITIVE[self.condition_indices]

    def select_trials(self, selection: IntArray | BoolArray | slice) -> Self:
        """Return a copy with the trials that the NumPy index `selection` selects, in that order."""
        return replace(self, features=self.features[selection], condition_indices=self.condition_indices[selection])


class _TableColumns(NamedTuple):
    """The column indices of a feature table. An optional column that the table does not have is None."""

    participant: int
    label: int
    trial: int | None
    arousal: int | None
    features: list[int]


def read_feature_table(path: Path, settings: TrialSettings) -> list[ParticipantTrials]:
    """Read a table with one row per trial, and group the trials by participant.

    Parameters
    ----------
    path
        A table with the columns `subject`, `condition` or `label`, and features such as `S1_D1_w1`. The columns
        `trial`, `arousal` and `simulated` are optional.
    settings
        The labels of the positive and the negative class.

    Raises
    ------
    TableError
        If the table is unreadable, lacks a column, has no rows or has an invalid cell.
    """
    table = read_table(path, _has_feature_column, "feature columns such as S1_D1_w1")
    channels = _find_channels(table)
    columns = _find_columns(table, channels)
    marker_parser = MarkerParser(settings)
    trials_by_key = defaultdict(list)
    ids_by_key: dict[str, str] = {}
    for line_number, row in table.rows:
        condition_index = _parse_condition(table, line_number, row, columns, marker_parser, settings)
        sort_key = line_number if columns.trial is None else table.parse_number(line_number, row, columns.trial)
        participant_id = table.get_required_text(line_number, row, columns.participant)
        features = [table.parse_number(line_number, row, column) for column in columns.features]
        key = normalize_participant_id(participant_id)
        ids_by_key.setdefault(key, participant_id)
        trials_by_key[key].append(_TrialRow(sort_key, condition_index, features))
    is_simulated = _has_simulated_row(table)
    return [
        _build_participant(ids_by_key[key], channels, trials, is_simulated) for key, trials in trials_by_key.items()
    ]


def _has_feature_column(column_keys: set[str]) -> bool:
    return any(_FEATURE_COLUMN_PATTERN.fullmatch(key) for key in column_keys)


def _find_channels(table: TextTable) -> tuple[str, ...]:
    """Return the names of the channels that have a feature column, sorted by source and detector number."""
    pairs = set()
    for key in table.column_keys:
        match = _FEATURE_COLUMN_PATTERN.fullmatch(key)
        if match:
            pairs.add((int(match["source"]), int(match["detector"])))
    return tuple(f"S{source}_D{detector}" for source, detector in sorted(pairs))


def _find_columns(table: TextTable, channels: tuple[str, ...]) -> _TableColumns:
    """Locate the columns. Raise a `TableError` if a required one is missing or the table has no rows."""
    feature_columns = []
    for name in build_feature_names(channels):
        column = table.find_column([name.casefold()])
        if column is None:
            raise TableError(f'{table.path} has no column "{name}". Each channel needs its windows w1, w2 and w3.')
        feature_columns.append(column)
    participant_column = table.find_column(["subject", "participant", "participant_id"])
    label_column = table.find_column(["condition", "trial_type", "label"])
    if participant_column is None:
        raise TableError(f'{table.path} has no column "subject" with the participant id of each row. Add it.')
    if label_column is None:
        raise TableError(f'{table.path} has no column "condition" (or "label"). Add it.')
    if not table.rows:
        raise TableError(f"{table.path} has a header and no trials. Add a row for each.")
    trial_column = table.find_column(["trial"])
    arousal_column = table.find_column(["arousal"])
    return _TableColumns(participant_column, label_column, trial_column, arousal_column, feature_columns)


def _parse_condition(
    table: TextTable,
    line_number: int,
    row: list[str],
    columns: _TableColumns,
    marker_parser: MarkerParser,
    settings: TrialSettings,
) -> int:
    """Return the row's index in `CONDITIONS`. An arousal cell overrides the arousal that the label implies."""
    label_text = table.get_required_text(line_number, row, columns.label)
    onset = marker_parser.parse_marker(label_text)
    if not isinstance(onset, Onset) or onset.label is None:
        known_labels = ", ".join(map(str, settings.positive + settings.negative))
        problem = f'"{label_text}" is none of {known_labels}. Correct it, or name it with --positive.'
        raise table.build_cell_error(line_number, columns.label, problem)
    stated_arousal = None
    if columns.arousal is not None:
        stated_arousal = _parse_arousal(table, line_number, row[columns.arousal], columns.arousal)
    return encode_condition(onset.label, stated_arousal or onset.arousal)


def _has_simulated_row(table: TextTable) -> bool:
    column = table.find_column(["simulated"])
    if column is None:
        return False
    return any(row[column].casefold() not in ("", "0", "false", "no") for _, row in table.rows)


def _build_participant(
    participant_id: str, channels: tuple[str, ...], trials: list[_TrialRow], is_simulated: bool
) -> ParticipantTrials:
    """Sort `trials` by trial number and stack them. If a number repeats, the numbering restarted: keep the order."""
    sort_keys = {trial.sort_key for trial in trials}
    if len(sort_keys) == len(trials):
        trials = sorted(trials, key=lambda trial: trial.sort_key)
    features = np.array([trial.features for trial in trials])
    condition_indices = np.array([trial.condition_index for trial in trials])
    return ParticipantTrials(participant_id, channels, features, condition_indices, simulated=is_simulated)


def _parse_arousal(table: TextTable, line_number: int, text: str, column: int) -> Arousal | None:
    """Return the arousal level that the cell `text` names, or None if the cell is empty."""
    for level in AROUSAL_LEVELS:
        if text.casefold() == (level or ""):
            return level
    raise table.build_cell_error(
        line_number, column, f'"{text}" is neither high nor low. Correct it, or leave the cell empty.'
    )
