"""Mapping a stream's columns to a montage's channels, by label and never by position.

The engine does this when a signal stream connects. Each channel needs two components: the shorter and the longer
wavelength, or HbO and HbR. They have the component indices 0 and 1.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from affectloop.acquisition.records import Column, StreamHeader
from affectloop.core.config.settings import Quantity, SourceSettings
from affectloop.core.errors import MontageError, StreamError
from affectloop.core.montage import Montage, OptodePair

MIN_RATE_HZ = 2.9  # below about 3 Hz the cardiac pulse, and with it the scalp coupling, cannot be measured
MAX_RATE_HZ = 1000.0
NOMINAL_WAVELENGTHS_NM = (760.0, 850.0)
# The Beer-Lambert law needs one wavelength on each side of the isosbestic point, which is near 800 nm.
_WAVELENGTH_RANGES_NM = ((650.0, 800.0), (800.0, 1000.0))

_CONTENT_PATTERN = r"(?P<content>\d{3}(?!\d)(?:\.\d+)?|O2Hb|HHb|HbO|HbR)"  # a wavelength in nm, or a chromophore
_LABEL_SUFFIX_PATTERN = rf"(?:[\s_]*\[?{_CONTENT_PATTERN}\s*(?:nm)?\]?|$)"
# Like "Rx1 - L3 [757nm]" or "Rx1 - Tx2 O2Hb".
_ARTINIS_LABEL = re.compile(
    r"(?:\[\w+\]\s*)?Rx(?P<detector>\d{1,6})\s*-\s*(?:L(?P<led>\d{1,6})|Tx(?P<source>\d{1,6}))(?!\d)"
    + _LABEL_SUFFIX_PATTERN,
    re.IGNORECASE,
)
# Like "S1_D1 760".
_SOURCE_DETECTOR_LABEL = re.compile(
    r"S(?P<source>\d{1,6})\s*[-_]\s*D(?P<detector>\d{1,6})(?!\d)" + _LABEL_SUFFIX_PATTERN, re.IGNORECASE
)
# Like "1-1:1-0", which is source-detector:index.
_NIRX_LABEL = re.compile(
    r"(?P<source>\d{1,6})-(?P<detector>\d{1,6}):\d+(?:-\d+)?" + _LABEL_SUFFIX_PATTERN, re.IGNORECASE
)
_CONTENT_ELEMENT = re.compile(rf"(?:f?nirs_)?{_CONTENT_PATTERN}\s*(?:nm)?", re.IGNORECASE)
_CHROMOPHORE_NAMES = ("HbO", "HbR")
_CHROMOPHORE_INDICES = {"o2hb": 0, "hbo": 0, "hhb": 1, "hbr": 1}
_QUANTITIES_BY_TYPE: dict[str, Quantity] = {
    "optical_density": "optical_density",
    "optical_density_ln": "optical_density_ln",
    "fnirs_od": "optical_density_ln",
    "intensity": "intensity",
    "fnirs_cw_amplitude": "intensity",
    "nirs_raw": "intensity",
}
_VOLTAGE_UNITS = ("v", "mv", "volt", "volts")
_QUANTITY_NAMES: dict[Quantity, str] = {
    "optical_density": "base-10 optical density",
    "optical_density_ln": "natural-log optical density",
    "intensity": "light intensity",
}
_CONCENTRATION_UNIT = re.compile(  # U+FFFD replaces a µ that was not encoded as UTF-8
    r"(?P<prefix>m|milli|u|μ|\ufffd|micro|n|nano|)(?:m|mol|molar|moles?)(?:/l|/dm\^?3)?(?P<length>[\s*·.x]+[mc]m)?"
)
_MICROMOLAR_BY_PREFIX = {"": 1e6, "m": 1e3, "milli": 1e3, "n": 1e-3, "nano": 1e-3}
_MICROMOLAR_BY_EXPONENT = {"0": 1e6, "-3": 1e3}  # MNE states a unit as a power of ten of M


class Optics(NamedTuple):
    """What the mapped columns hold.

    Attributes
    ----------
    quantity
        Light intensity, optical density or haemoglobin.
    wavelengths_nm
        Each channel's shorter and longer wavelength. For haemoglobin, these are `NOMINAL_WAVELENGTHS_NM`.
    micromolar_per_unit
        For haemoglobin, the factor that converts the values to µM.
    """

    quantity: Quantity
    wavelengths_nm: tuple[tuple[float, float], ...]
    micromolar_per_unit: float = 1.0


class ColumnMap(NamedTuple):
    """The columns of a stream that make up a `Chunk`.

    Attributes
    ----------
    indices
        The index of each channel's shorter wavelength or HbO, then that of each channel's longer wavelength or HbR.
    optics
        What those columns hold.
    """

    indices: list[int]
    optics: Optics


class _ParsedColumn(NamedTuple):
    """A column that holds one component of one source-detector pair."""

    column_index: int
    pair: OptodePair
    component_index: int
    wavelength_nm: float | None  # None for haemoglobin
    is_artinis: bool


def _parse_column(column_index: int, column: Column) -> _ParsedColumn | None:
    """Parse a column's label, or return None if it names no usable component of an fNIRS channel.

    If the label has only the optodes, the column's type or wavelength element gives the content.
    """
    label = column.label.strip()
    label_match = _ARTINIS_LABEL.match(label) or _SOURCE_DETECTOR_LABEL.match(label) or _NIRX_LABEL.match(label)
    if not label_match:
        return None
    content = label_match["content"]
    if not content:
        element_match = _CONTENT_ELEMENT.fullmatch(column.type) or _CONTENT_ELEMENT.fullmatch(column.wavelength)
        if not element_match:
            return None
        content = element_match["content"]
    content = content.lower()
    is_artinis = label_match.re is _ARTINIS_LABEL
    pair = (_parse_source_number(label_match), int(label_match["detector"]))
    if content in _CHROMOPHORE_INDICES:
        return _ParsedColumn(column_index, pair, _CHROMOPHORE_INDICES[content], None, is_artinis)
    wavelength_nm = float(content)
    for wavelength_index, (min_nm, max_nm) in enumerate(_WAVELENGTH_RANGES_NM):
        if min_nm <= wavelength_nm < max_nm:
            return _ParsedColumn(column_index, pair, wavelength_index, wavelength_nm, is_artinis)
    return None


def _parse_source_number(label_match: re.Match[str]) -> int:
    """Return a label's source number. Artinis labels may number the LEDs instead, of which each source has two."""
    if label_match["source"]:
        return int(label_match["source"])
    return (int(label_match["led"]) + 1) // 2


def _parse_columns(columns: Iterable[Column]) -> list[_ParsedColumn]:
    """Parse `columns`, and omit those that name no fNIRS channel."""
    parsed_columns = []
    for index, column in enumerate(columns):
        parsed_column = _parse_column(index, column)
        if parsed_column:
            parsed_columns.append(parsed_column)
    return parsed_columns


def map_columns(stream: StreamHeader, montage: Montage, settings: SourceSettings) -> ColumnMap:
    """Find the two columns of each channel of a montage. Other columns are ignored.

    If the stream has both, columns by wavelength are preferred to haemoglobin, unless `source.quantity` requests that.

    Parameters
    ----------
    stream
        The signal stream.
    montage
        The required channels, in the order of the result.
    settings
        The `[source]` section, which can override the stream's labels, quantity, unit and wavelength order.

    Raises
    ------
    StreamError
        If the stream has text values, an unsupported sampling rate, or a haemoglobin unit that includes a path length.
    MontageError
        If a column is missing or duplicated, if `source.columns` is invalid, or if the quantity is unknown.
    """
    if stream.format == "string":
        raise StreamError(f"{stream} carries text, not a signal. Set source.stream in lab.toml to the fNIRS stream.")
    if stream.rate_hz and not MIN_RATE_HZ <= stream.rate_hz <= MAX_RATE_HZ:
        raise StreamError(f"{stream} runs at {stream.rate_hz:.3g} Hz. Record or export it at 3 to 1000 Hz.")
    pairs = [(channel.source, channel.detector) for channel in montage.channels]
    parsed_columns = _parse_usable_columns(stream, settings)
    selected_columns = _select_pair_columns(stream, pairs, montage.name, parsed_columns)
    return _build_column_map(stream, selected_columns, settings)


def map_complete_pairs(stream: StreamHeader, settings: SourceSettings) -> tuple[list[OptodePair], ColumnMap] | None:
    """Return the sorted source-detector pairs of `stream` that have both columns, and their map. No montage is needed.

    Return None if there is no such pair, or if the columns have a fault for which `map_columns` raises an error.
    """
    try:
        parsed_columns = _parse_usable_columns(stream, settings)
        first_component_pairs = {column.pair for column in parsed_columns if column.component_index == 0}
        second_component_pairs = {column.pair for column in parsed_columns if column.component_index == 1}
        pairs = sorted(first_component_pairs & second_component_pairs)
        if not pairs:
            return None
        selected_columns = _select_pair_columns(stream, pairs, stream.name, parsed_columns)
        return pairs, _build_column_map(stream, selected_columns, settings)
    except MontageError, StreamError:
        return None


def describe_assumptions(stream: StreamHeader, column_map: ColumnMap, settings: SourceSettings) -> list[str]:
    """Return a note for each property of the mapped columns that is assumed, or that a setting overrides."""
    column = stream.columns[column_map.indices[0]]
    quantity = column_map.optics.quantity
    if quantity == "haemoglobin":
        notes = _describe_haemoglobin_unit(stream, column, settings)
    else:
        notes = _describe_light_quantity(stream, column, quantity, settings)
    if settings.swap_wavelengths:
        notes.append(f"{stream} is read with each channel's two columns exchanged, as source.swap_wavelengths is true.")
    return notes


def _describe_haemoglobin_unit(stream: StreamHeader, column: Column, settings: SourceSettings) -> list[str]:
    if settings.haemoglobin_unit:
        return [f"{stream} is read as haemoglobin in {settings.haemoglobin_unit}, by source.haemoglobin_unit."]
    is_stated = is_concentration_unit(column.unit) or column.unit in _MICROMOLAR_BY_EXPONENT
    if is_stated and not settings.quantity:
        return []
    cause = "as source.quantity is set" if is_stated else "as it states no unit of concentration"
    return [f"{stream} is read as haemoglobin in µM, {cause}. source.haemoglobin_unit sets another unit."]


def _describe_light_quantity(
    stream: StreamHeader, column: Column, quantity: Quantity, settings: SourceSettings
) -> list[str]:
    if quantity == _get_stated_quantity(column):
        return []
    interpretation = f"{stream} is read as {_QUANTITY_NAMES[quantity]}"
    if settings.quantity:
        return [f"{interpretation}, by source.quantity."]
    evidence = f'its unit is "{column.unit}"' if quantity == "intensity" else "its labels are OxySoft's"
    return [f"{interpretation}, since {evidence}. source.quantity overrides that."]


def _parse_usable_columns(stream: StreamHeader, settings: SourceSettings) -> list[_ParsedColumn]:
    """Return the columns by wavelength, or the haemoglobin columns if there are no others or they are requested."""
    if settings.columns:
        parsed_columns = _parse_configured_columns(stream, settings)
    else:
        parsed_columns = _parse_labelled_columns(stream)
    light_columns = [parsed_column for parsed_column in parsed_columns if parsed_column.wavelength_nm]
    haemoglobin_columns = [parsed_column for parsed_column in parsed_columns if not parsed_column.wavelength_nm]
    if haemoglobin_columns and settings.quantity == "haemoglobin":
        return haemoglobin_columns
    return light_columns or haemoglobin_columns


def _build_column_map(
    stream: StreamHeader, selected_columns: list[_ParsedColumn], settings: SourceSettings
) -> ColumnMap:
    """Build the map of the result of `_select_pair_columns`. Its first column determines the quantity and the unit."""
    channel_count = len(selected_columns) // 2
    first_columns = selected_columns[:channel_count]
    second_columns = selected_columns[channel_count:]
    wavelengths_nm = tuple(
        (first.wavelength_nm or NOMINAL_WAVELENGTHS_NM[0], second.wavelength_nm or NOMINAL_WAVELENGTHS_NM[1])
        for first, second in zip(first_columns, second_columns, strict=True)
    )
    column = stream.columns[selected_columns[0].column_index]
    if selected_columns[0].wavelength_nm:
        quantity = _resolve_light_quantity(stream, column, selected_columns[0], settings)
        optics = Optics(quantity, wavelengths_nm)
    else:
        default_unit = "uM" if settings.quantity else column.unit
        unit = settings.haemoglobin_unit or default_unit
        optics = Optics("haemoglobin", wavelengths_nm, _parse_micromolar_per_unit(stream, unit))
    ordered_columns = second_columns + first_columns if settings.swap_wavelengths else selected_columns
    return ColumnMap([parsed_column.column_index for parsed_column in ordered_columns], optics)


def group_components_by_pair(columns: Iterable[Column]) -> dict[OptodePair, set[int]]:
    """Return the component indices that `columns` has of each source-detector pair, with the pairs in column order."""
    component_indices = defaultdict(set)
    for parsed_column in _parse_columns(columns):
        component_indices[parsed_column.pair].add(parsed_column.component_index)
    return component_indices


def is_concentration_unit(unit: str) -> bool:
    """Return whether `unit` is a molar concentration, such as "µM" or "mmol/L", or one multiplied by a length."""
    return bool(_CONCENTRATION_UNIT.fullmatch(unit.casefold()))


def _parse_micromolar_per_unit(stream: StreamHeader, unit: str) -> float:
    """Return the factor that converts `unit` to µM. An unknown unit is assumed to be µM."""
    unit_match = _CONCENTRATION_UNIT.fullmatch(unit.casefold())
    if not unit_match:
        return _MICROMOLAR_BY_EXPONENT.get(unit, 1.0)
    if unit_match["length"]:
        raise StreamError(
            f'{stream} gives haemoglobin in "{unit}", a concentration times an unknown path length. '
            "Export intensity or optical density instead."
        )
    return _MICROMOLAR_BY_PREFIX.get(unit_match["prefix"], 1.0)


def _parse_labelled_columns(stream: StreamHeader) -> list[_ParsedColumn]:
    """Parse the stream's own labels. Raise `MontageError` if none names an fNIRS channel."""
    parsed_columns = _parse_columns(stream.columns)
    if not parsed_columns:
        first_label = stream.columns[0].label
        description = f'labels such as "{first_label}", which name no fNIRS channel' if first_label else "no labels"
        raise MontageError(
            f"{stream} has {len(stream.columns)} columns with {description}; expected are labels like "
            '"Rx1 - L3 [757nm]", "S1_D1 760", or "1-1:1-0" with a <wavelength> element. '
            "Assign the columns with source.columns in lab.toml."
        )
    return parsed_columns


def _parse_configured_columns(stream: StreamHeader, settings: SourceSettings) -> list[_ParsedColumn]:
    """Parse the labels that `source.columns` assigns. Raise `MontageError` for an invalid label or column number."""
    parsed_columns: dict[int, _ParsedColumn] = {}
    for label, column_number in settings.columns.items():
        parsed_column = _parse_column(column_number - 1, Column(label))
        if parsed_column is None:
            raise MontageError(f'source.columns: "{label}" is not a channel. Write it like "S1_D1 760" or "S1_D1 HbO".')
        entry = f'source.columns: column {column_number} for "{label}"'
        if column_number in parsed_columns:
            raise MontageError(f"{entry} is assigned twice. Columns count from 1.")
        if column_number > len(stream.columns):
            raise MontageError(f"{entry} is past the last, {len(stream.columns)}. Columns count from 1.")
        parsed_columns[column_number] = parsed_column
    return list(parsed_columns.values())


def _select_pair_columns(
    stream: StreamHeader, pairs: Sequence[OptodePair], montage_name: str, parsed_columns: list[_ParsedColumn]
) -> list[_ParsedColumn]:
    """Return the column of each pair's first component, then that of each pair's second component.

    Of several wavelengths in a component's range, the nearest to the nominal one is selected. Raise `MontageError` if a
    column is missing or duplicated.
    """
    candidates = defaultdict(list)
    for parsed_column in parsed_columns:
        candidates[parsed_column.pair, parsed_column.component_index].append(parsed_column)
    required_keys = [(pair, 0) for pair in pairs] + [(pair, 1) for pair in pairs]

    missing_keys = [key for key in required_keys if key not in candidates]
    if missing_keys:
        pair, component_index = missing_keys[0]
        description = _describe_column(pair, component_index, parsed_columns[0])
        available_count = len(required_keys) - len(missing_keys)
        remedy = "Turn that channel on in OxySoft's LSL mapping" if stream.hostname else "Export it with that channel"
        raise MontageError(
            f"{stream} has no column for {description} ({available_count} of the {len(required_keys)} columns of "
            f"{montage_name} found). {remedy}, or choose another montage with montage.file in lab.toml."
        )

    selected_columns = []
    for pair, component_index in required_keys:
        nearest, *others = sorted(candidates[pair, component_index], key=_compute_nominal_distance_nm)
        # An Artinis source has two LEDs, so any further column in the same range comes from another device.
        if others and (nearest.is_artinis or others[0].wavelength_nm == nearest.wavelength_nm):
            description = _describe_column(pair, component_index, parsed_columns[0])
            raise MontageError(
                f"{stream} has {description} twice, in columns {nearest.column_index + 1} and "
                f"{others[0].column_index + 1}. "
                "Stream one device at a time, or pick the columns with source.columns in lab.toml."
            )
        selected_columns.append(nearest)
    return selected_columns


def _compute_nominal_distance_nm(column: _ParsedColumn) -> float:
    """Return the distance of a column's wavelength from the nominal wavelength of its component."""
    return abs((column.wavelength_nm or 0) - NOMINAL_WAVELENGTHS_NM[column.component_index])


def _describe_column(pair: OptodePair, component_index: int, example: _ParsedColumn) -> str:
    """Name a component of `pair` for an error message, in the style of the stream's column `example`."""
    source, detector = pair
    name = f"Rx{detector} - Tx{source}" if example.is_artinis else f"S{source}_D{detector}"
    if example.wavelength_nm:
        return f"{name} near {NOMINAL_WAVELENGTHS_NM[component_index]:.0f} nm"
    return f"{name} {_CHROMOPHORE_NAMES[component_index]}"


def _get_stated_quantity(column: Column) -> Quantity | None:
    """Return the quantity that the column's type or unit element names, if either does."""
    return _QUANTITIES_BY_TYPE.get(column.type.lower()) or _QUANTITIES_BY_TYPE.get(column.unit.lower())


def _resolve_light_quantity(
    stream: StreamHeader, column: Column, parsed_column: _ParsedColumn, settings: SourceSettings
) -> Quantity:
    """Return what a column by wavelength holds: from the settings, its metadata, its label's style or its unit."""
    quantity = settings.quantity or _get_stated_quantity(column)
    if quantity is None and parsed_column.is_artinis:
        return "optical_density"
    if quantity is None and column.unit.lower() in _VOLTAGE_UNITS:
        return "intensity"
    if quantity is None or quantity == "haemoglobin":
        raise MontageError(
            f"{stream} has columns by wavelength, and does not state their quantity. Set source.quantity in lab.toml "
            'to "optical_density" (base 10), "optical_density_ln" or "intensity".'
        )
    return quantity
