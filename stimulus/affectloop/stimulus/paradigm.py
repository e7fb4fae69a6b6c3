"""Load a paradigm: the TOML file that sets the number of trials, their phases and the phases' durations."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from affectloop.core.config.settings import BUILT_IN_PARADIGMS
from affectloop.core.config.toml_loader import convert_to_struct, read_toml

PARADIGM_DIRECTORY = Path(__file__).with_name("paradigms")

Seconds = Annotated[float, Meta(ge=0, le=3600)]
Pixels = Annotated[int, Meta(ge=16, le=16384)]


class Paradigm(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The structure and timing of a presentation. paradigms/iaps.toml documents each field."""

    pictures: Annotated[int, Meta(ge=0, le=10000)]
    blocks: Annotated[int, Meta(ge=1, le=100)]
    balanced: bool
    size_px: tuple[Pixels, Pixels]
    rest_s: Seconds
    instruction: str
    drift_correction: bool
    cross_s: Seconds
    gaze_trigger: bool
    picture_s: Annotated[float, Meta(gt=0, le=3600)]
    ratings: Literal["off", "record", "labels"]
    blank_s: Seconds


def load_paradigm(name_or_path: str) -> Paradigm:
    """Load a built-in paradigm by its name, or a paradigm file. Missing keys get the values in iaps.toml.

    Raises
    ------
    SettingsError
        If the file cannot be read, or has an unknown key or an invalid value.
    """
    if name_or_path.lower() in BUILT_IN_PARADIGMS:
        path = PARADIGM_DIRECTORY / f"{name_or_path.lower()}.toml"
    else:
        path = Path(name_or_path)
    defaults = read_toml(PARADIGM_DIRECTORY / "iaps.toml")
    return convert_to_struct(defaults | read_toml(path), Paradigm, path)
