"""Reading marker texts for the engine, from a marker stream with any number of columns or from the signal's own."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from affectloop.acquisition.records import MarkerRow, MarkerRowReader, Samples, StreamHeader
from affectloop.core.config.settings import Settings
from affectloop.core.errors import SettingsError
from affectloop.core.events import Alarm
from affectloop.core.markers import MalformedOnset, MarkerParser, Onset

_EVENT_COLUMN_LABEL = re.compile(r"(\[\w+\]\s*)?\(?(event|marker|trigger)s?\)?", re.IGNORECASE)
_MIN_COUNTER_ROW_COUNT = 3  # a column must increase over this many rows to count as a counter
_MAX_LISTED_COLUMN_COUNT = 12  # in an error message


class LabelColumnSelector:
    """Select the column of a marker stream that holds the labels, from the rows registered so far.

    A column whose numbers increase with every row is a time or a counter, even if one of them equals a label.

    Parameters
    ----------
    stream
        The marker stream.
    settings
        `[trials]` defines the labels, and `source.marker_column` overrides the selection.
    """

    def __init__(self, stream: StreamHeader, settings: Settings) -> None:
        self._stream = stream
        self._marker_parser = MarkerParser(settings.trials)
        self._marker_column_setting = settings.source.marker_column
        self._fixed_index = _find_configured_column(stream, self._marker_column_setting)
        self._row_count = 0
        # The latest number of each column whose numbers have increased with every row, by column index.
        self._rising_column_numbers = dict.fromkeys(range(len(stream.columns)), -math.inf)
        self._text_column_indices: set[int] = set()
        self._label_column_indices: set[int] = set()

    def register_row(self, row: MarkerRow) -> None:
        """Update, from `row`, which columns have held text or a label, and which are still increasing."""
        if self._fixed_index is not None:
            return
        self._row_count += 1
        numbers = {index: _parse_number(row[index]) for index in self._rising_column_numbers}
        self._rising_column_numbers = {
            index: number for index, number in numbers.items() if number > self._rising_column_numbers[index]
        }
        for index, text in enumerate(row):
            if text:
                self._text_column_indices.add(index)
                if self._marker_parser.parse_marker(text):
                    self._label_column_indices.add(index)

    def get_candidate_indices(self) -> list[int]:
        """Return the indices of the columns that have held a label, or else that of the first that has held text.

        Counters are excluded, unless no other column qualifies.
        """
        if self._fixed_index is not None:
            return [self._fixed_index]
        counter_indices = set(self._rising_column_numbers) if self._row_count >= _MIN_COUNTER_ROW_COUNT else set()
        if self._label_column_indices:
            label_indices = self._label_column_indices - counter_indices
            return sorted(label_indices or self._label_column_indices)
        text_indices = self._text_column_indices - counter_indices
        return [min(text_indices or self._text_column_indices, default=0)]

    def select_text(self, row: MarkerRow) -> str:
        """Return the marker text of `row`, which must have been passed to `register_row`.

        Raises
        ------
        SettingsError
            If the stream lacks `source.marker_column`, or the columns that have held labels disagree in this row.
        """
        if self._fixed_index is None and self._marker_column_setting is not None:
            listed_columns = self._stream.columns[:_MAX_LISTED_COLUMN_COUNT]
            labels = [column.label or str(number) for number, column in enumerate(listed_columns, 1)]
            raise SettingsError(
                f'{self._stream} has no column "{self._marker_column_setting}"; its columns are {", ".join(labels)}. '
                "Correct source.marker_column in lab.toml, or leave the stream out with source.markers."
            )
        first_index, *other_indices = self.get_candidate_indices()
        for other_index in other_indices:
            if self._classify_text(row[other_index]) != self._classify_text(row[first_index]):
                raise SettingsError(
                    f"{self._stream} has labels in columns {first_index + 1} and {other_index + 1}, which disagree "
                    f'("{row[first_index]}" and "{row[other_index]}"). '
                    "Set source.marker_column in lab.toml to the one that gives the trials."
                )
        return row[first_index]

    def _classify_text(self, text: str) -> object:
        """Return a key that is equal for texts that mean the same marker. Onsets are compared by label only."""
        marker = self._marker_parser.parse_marker(text)
        if isinstance(marker, MalformedOnset):
            marker = marker.onset
        return (Onset, marker.label) if isinstance(marker, Onset) else marker


class MarkerTextReader:
    """Convert one marker stream's samples to marker texts. The parameters are those of `LabelColumnSelector`."""

    def __init__(self, stream: StreamHeader, settings: Settings) -> None:
        self._rows = MarkerRowReader(stream)
        self._column_selector = LabelColumnSelector(stream, settings)
        self._is_error_reported = False

    def read_texts(self, samples: Samples, offset_s: float) -> Iterator[tuple[float, str] | Alarm]:
        """Yield the timestamp, with the clock offset `offset_s` added, and the text of each marker in `samples`.

        A row whose label column cannot be selected is skipped. The stream's first such row yields an alarm.
        """
        for timestamp, row in self._rows.read_rows(samples.timestamps + offset_s, samples.values):
            self._column_selector.register_row(row)
            try:
                text = self._column_selector.select_text(row)
            except SettingsError as error:
                if not self._is_error_reported:
                    self._is_error_reported = True
                    yield Alarm(code="marker", message=f"{error} Such markers are recorded, but start no trial.")
                continue
            if text:
                yield timestamp, text


def _find_configured_column(stream: StreamHeader, setting: str | int | None) -> int | None:
    """Return the index of the only column, or of the one whose label or 1-based number is `setting`, or else None."""
    if len(stream.columns) == 1 or stream.is_one_hot:
        return 0
    if setting is None:
        return None
    requested_column = str(setting).strip().casefold()
    for index, column in enumerate(stream.columns):
        if requested_column in (column.label.casefold(), str(index + 1)):
            return index
    return None


def _parse_number(text: str) -> float:
    """Return `text` as a number: 0 if it is empty, and NaN if it is not numeric."""
    try:
        return float(text or "0")
    except ValueError:
        return math.nan


class EventColumnReader:
    """Read markers from the signal's columns that are labelled `Event`, `Marker` or `Trigger`.

    A marker is a change to an integer other than 0, so a code that is held for many samples is one marker.
    """

    def __init__(self) -> None:
        self._previous_codes: dict[int, float] = {}  # by column index

    def connect_stream(self, stream: StreamHeader) -> None:
        """Find the event columns of `stream`. A code that is held across a reconnection is not a new marker."""
        previous_codes = {}
        for index, column in enumerate(stream.columns):
            if stream.format != "string" and _EVENT_COLUMN_LABEL.fullmatch(column.label):
                previous_codes[index] = self._previous_codes.get(index, 0.0)
        self._previous_codes = previous_codes

    def read_markers(self, values: NDArray[Any]) -> Sequence[tuple[int, str]]:
        """Return the row index and the text of each marker in `values`, of shape (sample, column), in row order."""
        markers = []
        for column, previous_code in self._previous_codes.items():
            codes = values[:, column]
            if not previous_code and not np.count_nonzero(codes):
                continue
            for row_index, code in enumerate(codes.tolist()):
                if code != previous_code and float(code).is_integer():
                    previous_code = code
                    if code:
                        markers.append((row_index, f"{code:.10g}"))
            self._previous_codes[column] = previous_code
        return sorted(markers) if markers else ()
