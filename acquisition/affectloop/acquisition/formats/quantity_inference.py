"""Infer what a file does not state about its values: the logarithm base of optical density, and haemoglobin's unit."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from affectloop.acquisition.stages.optical_density import OXYSOFT_PLACEHOLDER
from affectloop.core.array_types import Float64Array
from affectloop.core.config.settings import Quantity, SourceSettings

_SAMPLED_ROW_COUNT = 1000
_MIN_ABSOLUTE_DENSITY = 0.1
_MIN_DENSITY_SPREAD = 0.2  # between channels; absolute densities differ by their optodes' coupling
_MIN_ABSOLUTE_FRACTION = 0.9
_PLACEHOLDER_TOLERANCE = 1e-5
_MAGNITUDE_PERCENTILE = 90
_MAX_MOLAR_MAGNITUDE = 2e-4
_MIN_MICROMOLAR_MAGNITUDE = 1e-2


@dataclass
class ReaderAssumptions:
    """The settings that a reader must respect, and the assumptions that it made where the file is not explicit.

    Attributes
    ----------
    path
        The file being read.
    settings
        The `[source]` settings, which override what a reader infers.
    notes
        A sentence for each assumption.
    ambiguities
        Error messages, each with the setting that resolves it. The reader continues with its default, so that a stored
        session that was made with that default still opens.
    """

    path: Path
    settings: SourceSettings
    notes: list[str] = field(default_factory=list)
    ambiguities: list[str] = field(default_factory=list)


def infer_density_quantity(values: Float64Array, is_artinis: bool, assumptions: ReaderAssumptions) -> Quantity:
    """Infer whether optical density is a base-10 or a natural logarithm.

    MNE and Homer3 write natural-log changes around 0. OxySoft writes absolute base-10 values up to its placeholder.

    Parameters
    ----------
    values : shape (sample, column)
        The optical density.
    is_artinis
        Whether the file names Artinis as the manufacturer.
    assumptions
        Receives a note on the result, and an ambiguity if the evidence conflicts.

    Returns
    -------
    quantity
        "optical_density" for base 10, or "optical_density_ln".
    """
    if assumptions.settings.quantity:
        return "optical_density_ln"  # `source.quantity` overrides it when the columns are mapped
    file_name = assumptions.path.name
    maximum = np.fmax.reduce(values, axis=None)
    column_medians = _compute_column_medians(values)
    is_absolute = len(column_medians) > 0 and np.mean(column_medians > _MIN_ABSOLUTE_DENSITY) >= _MIN_ABSOLUTE_FRACTION
    is_in_oxysoft_range = is_absolute and column_medians.max() < OXYSOFT_PLACEHOLDER + _PLACEHOLDER_TOLERANCE
    quantity: Quantity = "optical_density"
    if abs(maximum - OXYSOFT_PLACEHOLDER) < _PLACEHOLDER_TOLERANCE:
        interpretation = f"base 10, since its maximum is OxySoft's placeholder {OXYSOFT_PLACEHOLDER}"
    elif is_artinis and is_in_oxysoft_range:
        interpretation = "base 10, since it names Artinis as its manufacturer and its values are absolute"
    else:
        quantity = "optical_density_ln"
        interpretation = "a natural logarithm, as MNE and Homer3 write it"
        if is_artinis or (is_in_oxysoft_range and np.ptp(column_medians) > _MIN_DENSITY_SPREAD):
            description = (
                "is from an Artinis device"
                if is_artinis
                else f"is absolute ({column_medians.min():.2g} to {column_medians.max():.2g})"
            )
            assumptions.ambiguities.append(
                f"The optical density in {assumptions.path} {description}, and its logarithm is not stated. Set "
                'source.quantity in lab.toml to "optical_density" for base 10, as OxySoft writes it, or to '
                '"optical_density_ln" for a natural logarithm, as MNE and Homer3 do.'
            )
    assumptions.notes.append(
        f"The optical density in {file_name} is read as {interpretation}. source.quantity overrides that."
    )
    return quantity


def infer_haemoglobin_unit(values: Float64Array, assumptions: ReaderAssumptions) -> str:
    """Infer the unit of haemoglobin concentrations from their magnitude.

    Parameters
    ----------
    values : shape (sample, column)
        The concentrations.
    assumptions
        Receives a note on the result, and an ambiguity if the magnitude fits neither unit.

    Returns
    -------
    unit
        "M" or "uM", which are six orders of magnitude apart.
    """
    magnitudes = np.abs(_sample_rows(values))
    magnitudes = magnitudes[(magnitudes > 0) & np.isfinite(magnitudes)]
    magnitude = float(np.percentile(magnitudes, _MAGNITUDE_PERCENTILE)) if len(magnitudes) else 0.0
    unit = "uM" if magnitude > _MIN_MICROMOLAR_MAGNITUDE else "M"
    if assumptions.settings.haemoglobin_unit or assumptions.settings.quantity:
        return unit
    description = f"states no unit for its haemoglobin, whose values are about {magnitude:.2g}"
    assumptions.notes.append(
        f"{assumptions.path.name} {description}, so they are read as {unit}. source.haemoglobin_unit overrides that."
    )
    if _MAX_MOLAR_MAGNITUDE < magnitude <= _MIN_MICROMOLAR_MAGNITUDE:
        assumptions.ambiguities.append(
            f"{assumptions.path} {description}: too large for M and too small for µM. Set source.haemoglobin_unit in "
            'lab.toml to its unit, such as "mM".'
        )
    return unit


def _sample_rows(values: Float64Array) -> Float64Array:
    """Return about `_SAMPLED_ROW_COUNT` evenly spaced rows, or all rows if there are fewer than twice as many."""
    return values[:: max(1, len(values) // _SAMPLED_ROW_COUNT)]


def _compute_column_medians(values: Float64Array) -> Float64Array:
    """Return the median of each column that has a finite value other than 0."""
    rows = _sample_rows(values)
    is_measured = np.isfinite(rows) & (rows != 0)
    measured_values = np.where(is_measured, rows, np.nan)
    measured_columns = measured_values[:, is_measured.any(axis=0)]
    column_medians: Float64Array = np.nanmedian(measured_columns, axis=0)
    return column_medians
