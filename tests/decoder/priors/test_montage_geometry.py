import re

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from affectloop.core.cap_templates import build_brite24_layout
from affectloop.core.config.settings import DecoderSettings, SignalSettings
from affectloop.core.errors import ModelError
from affectloop.decoder.initial_model import describe_initial_model, load_initial_model
from affectloop.decoder.model_file import ModelFile, build_model_header
from affectloop.decoder.priors.montage_geometry import describe_geometry_difference, get_optode_positions
from affectloop.decoder.priors.participant_statistics import compute_participant_statistics
from tests.support import synthetic_cohorts

MONTAGE = build_brite24_layout().build_montage()
OPTODE_LABELS = list(get_optode_positions(MONTAGE))
FLAT_POSITIONS_MM = np.array(list(get_optode_positions(MONTAGE).values()))
# For each optode, the unit vector along x that points from the midline to its half of the cap.
GRID_SIDES = np.sign(FLAT_POSITIONS_MM[:, :1]) * [1, 0, 0]


def wrap_around_head(flat, radii_mm=(80, 95, 95), elevation=0.2):
    """Return positions on an ellipsoid, with x to the participant's right, y to the front and z up."""
    longitude = flat[:, 0] / 88
    latitude = flat[:, 1] / 88 + elevation
    directions = [-np.sin(longitude) * np.cos(latitude), np.cos(longitude) * np.cos(latitude), np.sin(latitude)]
    return np.transpose(directions) * radii_mm + [0, 5, 35]


def apply_rotation(points, axis, degrees):
    return Rotation.from_euler(axis, degrees, degrees=True).apply(points)


def to_positions(points):
    return dict(zip(OPTODE_LABELS, map(tuple, points.tolist()), strict=True))


def add_noise(points, seed):
    return points + np.random.default_rng(seed).normal(0, 3, points.shape)


FOREHEAD_POSITIONS_MM = wrap_around_head(FLAT_POSITIONS_MM)
TEMPORAL_POSITIONS_MM = wrap_around_head(FLAT_POSITIONS_MM + 70 * GRID_SIDES)
DIGITISER_POSITIONS_MM = apply_rotation(FOREHEAD_POSITIONS_MM, "xyz", [130, 40, -70]) + np.array([200, 100, -150])
MATCHING_GEOMETRIES = {
    "template": FLAT_POSITIONS_MM,
    "metres": FLAT_POSITIONS_MM / 1000,
    "translated": FLAT_POSITIONS_MM + np.array([500, -200, 90]),
    "35 mm": FLAT_POSITIONS_MM * 35 / 30,
    "adjacent grids": FLAT_POSITIONS_MM - 15 * GRID_SIDES,
    "forehead": FOREHEAD_POSITIONS_MM,
    "forehead at 35 mm": wrap_around_head(FLAT_POSITIONS_MM * 35 / 30),
    "high forehead": wrap_around_head(FLAT_POSITIONS_MM, elevation=0.5),
    "forehead in a CTF frame": apply_rotation(FOREHEAD_POSITIONS_MM, "z", -90),
    "forehead in a digitiser's frame": DIGITISER_POSITIONS_MM,
    "upright plane": np.column_stack(
        [-FLAT_POSITIONS_MM[:, 0], np.full(len(FLAT_POSITIONS_MM), 85), FLAT_POSITIONS_MM[:, 1]]
    ),
}
# The positions, and a pattern for the difference that must be reported.
DIFFERENT_GEOMETRIES = {
    "mirrored template": (FLAT_POSITIONS_MM * [-1, 1, 1], "mirror image"),
    "template upside down": (FLAT_POSITIONS_MM * [-1, -1, 1], r"rotated by 1\d\d°"),
    "swapped grids": (FLAT_POSITIONS_MM - 120 * GRID_SIDES, "displaced by"),
    "template on the sides": (FLAT_POSITIONS_MM + 60 * GRID_SIDES, "displaced by"),
    "mirrored forehead": (FOREHEAD_POSITIONS_MM * [-1, 1, 1], "mirror image"),
    "mirrored and translated": (FOREHEAD_POSITIONS_MM * [-1, 1, 1] + 300, "mirror image"),
    "forehead upside down": (wrap_around_head(-FLAT_POSITIONS_MM), r"rotated by 1\d\d°"),
    "sides": (TEMPORAL_POSITIONS_MM, "(displaced by|sides of the head)"),
    "sides of a narrow head": (
        wrap_around_head(FLAT_POSITIONS_MM + 65 * GRID_SIDES, (72, 98, 90), 0),
        "(displaced by|sides)",
    ),
    "parallel planes": (
        np.column_stack([-75 * GRID_SIDES[:, 0], 60 - abs(FLAT_POSITIONS_MM[:, 0]), FLAT_POSITIONS_MM[:, 1]]),
        "displaced by",
    ),
    "back": (apply_rotation(FOREHEAD_POSITIONS_MM, "z", 180), "different regions"),
    "top": (apply_rotation(FOREHEAD_POSITIONS_MM - [0, 5, 35], "x", 75), "different regions"),
}


def load_default_model(points):
    return load_initial_model(DecoderSettings(), MONTAGE.channel_names, SignalSettings(), to_positions(points))


@pytest.mark.parametrize("name", MATCHING_GEOMETRIES)
def test_matching_geometry_loads_shipped_prior(name):
    points = MATCHING_GEOMETRIES[name]
    variants = [points]
    if name != "metres":  # the noise is in mm
        variants += [add_noise(points, seed) for seed in range(10)]
    for variant in variants:
        assert len(load_default_model(variant).participants) == 23


@pytest.mark.parametrize("name", DIFFERENT_GEOMETRIES)
def test_different_geometry_skips_shipped_prior_with_note(name):
    points, difference = DIFFERENT_GEOMETRIES[name]
    for variant in (points, *(add_noise(points, seed) for seed in range(10))):
        model = load_default_model(variant)
        assert not model.participants
        assert re.search(f"geometry differs.*{difference}", describe_initial_model(DecoderSettings(), model))


def test_montage_without_positions_loads_shipped_prior():
    model = load_initial_model(DecoderSettings(), MONTAGE.channel_names, SignalSettings(), {})
    assert len(model.participants) == 23


def test_note_names_differing_channels():
    model = load_initial_model(DecoderSettings(), MONTAGE.channel_names[1:], SignalSettings())
    assert f"surplus: {MONTAGE.channel_names[0]}" in describe_initial_model(DecoderSettings(), model)


@pytest.mark.parametrize("name", DIFFERENT_GEOMETRIES)
def test_two_digitisations_of_any_montage_match(name):
    points, _ = DIFFERENT_GEOMETRIES[name]
    first = to_positions(add_noise(points, seed=1))
    second = to_positions(add_noise(points, seed=2))
    assert describe_geometry_difference(MONTAGE.channel_names, first, second) is None


def test_calibrated_prior_is_rejected_for_different_geometry(tmp_path):
    header = build_model_header(MONTAGE.channel_names, None, to_positions(TEMPORAL_POSITIONS_MM))
    statistics = compute_participant_statistics(synthetic_cohorts.make_participant(1))
    (tmp_path / "a.npz").write_bytes(ModelFile(header, [statistics]).to_bytes())
    settings = DecoderSettings(priors=("shipped", str(tmp_path / "a.npz")))
    model = load_initial_model(settings, MONTAGE.channel_names, None, to_positions(add_noise(TEMPORAL_POSITIONS_MM, 0)))
    assert len(model.participants) == 1
    assert "shipped prior" in describe_initial_model(settings, model)
    for points in (FLAT_POSITIONS_MM, TEMPORAL_POSITIONS_MM * [-1, 1, 1]):
        with pytest.raises(ModelError, match="geometry differs"):
            load_initial_model(settings, MONTAGE.channel_names, None, to_positions(points))
