"""The typed settings of a lab, with their defaults and limits, and loading them from a TOML file.

lab.toml beside this file documents every key, and is the file that `affectloop init` writes. The field names are the
keys of that file and of session.json.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from affectloop.core.bus.address import DEFAULT_ADDRESS
from affectloop.core.config.toml_loader import convert_to_struct, read_toml

SETTINGS_TEMPLATE_PATH = Path(__file__).with_name("lab.toml")
BUILT_IN_PARADIGMS = ("iaps", "emod")
SALIENCY_MODELS = ("casnet-resnet", "n-casnet-resnet", "casnet", "n-casnet")
DEFAULT_DECODER_MODEL = "adaptive"
SHIPPED_PRIOR_NAME = "shipped"  # in `decoder.priors`, selects the prior that is installed with the package

Quantity = Literal["optical_density", "optical_density_ln", "intensity", "haemoglobin"]
Device = Literal["auto", "cuda", "cpu"]
ValenceValue = Annotated[float, Meta(ge=-1, le=1)]
Port = Annotated[int, Meta(ge=0, le=65535)]
MarkerTexts = tuple[str | int, ...]


def normalize_marker(text: str | int) -> str:
    """Return the form in which markers are compared: "L: LSL 111", "LSL 111", 111 and "111.0" are equal."""
    marker = str(text).strip().casefold()
    marker = re.sub(r"^(\w+: )?lsl ", "", marker)
    return re.sub(r"^(\d+)\.0+$", r"\1", marker)


class SettingsSection(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An immutable TOML table, in which an unknown key is an error."""


class SourceSettings(SettingsSection, frozen=True):
    """The section `[source]`: which streams to read, and how to interpret their columns."""

    stream: str = "OxySoft"
    markers: tuple[str, ...] = ("*",)
    gaze: tuple[str, ...] = ("*",)
    quantity: Quantity | None = None
    wait_s: Annotated[float, Meta(ge=1, le=3600)] = 10.0
    columns: dict[str, Annotated[int, Meta(ge=1)]] = {}
    marker_column: str | Annotated[int, Meta(ge=1)] | None = None
    haemoglobin_unit: Literal["M", "mM", "uM", "nM"] | None = None
    swap_wavelengths: bool | None = None
    onset_origin: Literal["file", "first_sample"] | None = None


class MontageSettings(SettingsSection, frozen=True):
    """The section `[montage]`: where the optode layout comes from."""

    file: str | None = None
    template: str | None = None
    distance_mm: Annotated[float, Meta(ge=10, le=100)] | None = None


class SignalSettings(SettingsSection, frozen=True):
    """The section `[signal]`: preprocessing, and the criteria for bad channels and rejected trials."""

    warm_up_s: Annotated[float, Meta(ge=20, le=600)] = 30.0
    min_sci: Annotated[float, Meta(ge=-1, le=1)] = 0.8
    min_pulse: Annotated[float, Meta(gt=0, le=1)] = 0.7
    min_good_share: Annotated[float, Meta(gt=0, le=1)] = 0.25
    pathlength_factor: Annotated[float, Meta(ge=0.01, le=20)] = 6.0
    short_channel_regression: bool = False
    max_gap_s: Annotated[float, Meta(ge=0.5, le=10)] = 1.0
    reject_um: Annotated[float, Meta(gt=0)] = 80.0
    remove_startup_values: bool = True


class TrialSettings(SettingsSection, frozen=True):
    """The section `[trials]`: the markers that start a trial of each class."""

    positive: MarkerTexts = ("positive", "HAPV", "LAPV")
    negative: MarkerTexts = ("negative", "HANV", "LANV")
    unlabelled: MarkerTexts = ()

    def __post_init__(self) -> None:
        """Reject a marker that is listed for both classes."""
        positive_markers = set(map(normalize_marker, self.positive))
        negative_markers = set(map(normalize_marker, self.negative))
        conflicting_markers = positive_markers & negative_markers
        if conflicting_markers:
            raise ValueError(f'"{min(conflicting_markers)}" is both positive and negative')

    @property
    def label_keys(self) -> set[str]:
        """The normalised texts of the markers that start a trial."""
        return set(map(normalize_marker, self.positive + self.negative + self.unlabelled))


class DecoderSettings(SettingsSection, frozen=True):
    """The section `[decoder]`: the model and its priors."""

    model: str = DEFAULT_DECODER_MODEL  # checked against the decoder's registry, which this package cannot import
    priors: tuple[str, ...] = (SHIPPED_PRIOR_NAME,)


class NormsColumns(SettingsSection, frozen=True):
    """The value of `stimulus.norms_columns`: column names that override those recognised in a norms table."""

    image: str | None = None
    valence: str | None = None
    arousal: str | None = None


class StimulusSettings(SettingsSection, frozen=True):
    """The section `[stimulus]`: the paradigm, the images and their normative ratings."""

    paradigm: str = "iaps"
    pictures: str | None = None
    norms: str | None = None
    norms_scale: tuple[float, float] | None = None
    norms_columns: NormsColumns | None = None
    exclude: str | None = None

    def __post_init__(self) -> None:
        """Reject a rating scale whose bounds are equal or NaN."""
        if self.norms_scale and not abs(self.norms_scale[1] - self.norms_scale[0]) > 0:
            raise ValueError(f"stimulus.norms_scale needs two different bounds, got {list(self.norms_scale)}")


class DisplaySettings(SettingsSection, frozen=True):
    """The section `[display]`: the participant's screen, its geometry and its delay."""

    screen: Annotated[int, Meta(ge=0, le=16)] = 0
    width_cm: Annotated[float, Meta(ge=5, le=1000)] = 53.0
    distance_cm: Annotated[float, Meta(ge=10, le=1000)] = 70.0
    photodiode: bool = False
    lag_ms: Annotated[float, Meta(ge=0, le=500)] = 0.0


class TrackerSettings(SettingsSection, frozen=True):
    """The section `[tracker]`: the eye tracker, and the fixation that is required before each image."""

    kind: Literal["none", "mouse", "eyelink", "lsl"] = "none"
    radius_deg: Annotated[float, Meta(gt=0, le=20)] = 2.0
    hold_s: Annotated[float, Meta(gt=0, le=10)] = 0.3
    timeout_s: Annotated[float, Meta(gt=0, le=600)] = 10.0
    address: str | None = None  # required for an EyeLink, because pylink's own default is a public IP address
    eye: Literal["left", "right", "both"] = "right"
    rate_hz: Literal[250, 500, 1000, 2000] = 1000
    stream: str | None = None
    columns: tuple[str | int, str | int] | None = None
    units: Literal["fraction_up", "fraction", "pixels"] | None = None

    def __post_init__(self) -> None:
        """Require an address for an EyeLink."""
        if self.kind == "eyelink" and not (self.address or "").strip():
            raise ValueError("An EyeLink needs tracker.address, as shown on its host PC")


class RetrievalSettings(SettingsSection, frozen=True):
    """The section `[retrieval]`: the image library, its models and the search server."""

    library: str | None = None
    host: str = "127.0.0.1"
    port: Port = 5660
    device: Device = "auto"
    models: str | None = None
    saliency: str = SALIENCY_MODELS[0]
    valence: str | None = None


class LoopSettings(SettingsSection, frozen=True):
    """The section `[loop]`: how the closed loop selects the next image."""

    policy: Literal["off", "steer", "similar", "explore", "sham"] = "off"
    target: ValenceValue = 1.0
    floor: ValenceValue = -0.75
    calibration: Annotated[int, Meta(ge=4, le=10000)] = 20
    probe_every: Annotated[int, Meta(ge=0, le=10000)] = 5
    pooled: bool = False
    yoked_to: str | None = None
    blind: bool = False

    def __post_init__(self) -> None:
        """Reject the combinations with which the policy cannot select an image."""
        if self.policy == "sham" and not self.yoked_to:
            raise ValueError('loop.policy = "sham" needs loop.yoked_to, the session whose images it shows')
        if self.probe_every == 1:
            raise ValueError("loop.probe_every = 1 leaves no trial for the policy. Use 0, or 2 or more")


class ConsoleSettings(SettingsSection, frozen=True):
    """The section `[console]`: the operator's web page."""

    host: str = "127.0.0.1"
    port: Port = 5650
    blur: bool = False
    origins: tuple[Annotated[str, Meta(pattern=r"^https?://[^/\s]+\Z")], ...] = ()


class BusSettings(SettingsSection, frozen=True):
    """The section `[bus]`: the address of the event bus."""

    address: str = DEFAULT_ADDRESS


class AccessSettings(SettingsSection, frozen=True):
    """The section `[access]`: the keys that authenticate connections from other machines."""

    keys: str | None = None


class LslSettings(SettingsSection, frozen=True):
    """The section `[lsl]`: the machines to search for streams, and the streams to publish."""

    peers: tuple[Annotated[str, Meta(pattern=r"^[A-Za-z0-9.-]+\Z")], ...] = ()
    outlets: tuple[Literal["haemoglobin", "valence", "markers", "gaze"], ...] = ()


class SessionSettings(SettingsSection, frozen=True):
    """The section `[session]`: where sessions are stored."""

    folder: str = "sessions"


class Settings(SettingsSection, frozen=True):
    """All settings, with one field for each section of lab.toml."""

    source: SourceSettings = msgspec.field(default_factory=SourceSettings)
    montage: MontageSettings = MontageSettings()
    signal: SignalSettings = SignalSettings()
    trials: TrialSettings = TrialSettings()
    decoder: DecoderSettings = DecoderSettings()
    stimulus: StimulusSettings = StimulusSettings()
    display: DisplaySettings = DisplaySettings()
    tracker: TrackerSettings = TrackerSettings()
    retrieval: RetrievalSettings = RetrievalSettings()
    loop: LoopSettings = LoopSettings()
    console: ConsoleSettings = ConsoleSettings()
    bus: BusSettings = BusSettings()
    access: AccessSettings = AccessSettings()
    lsl: LslSettings = LslSettings()
    session: SessionSettings = SessionSettings()

    def apply_overrides(self, overrides: dict[str, Any], origin: Path | str = "The options") -> Settings:
        """Return a validated copy of these settings with some keys replaced.

        Parameters
        ----------
        overrides
            The new values by section and key, such as `{"signal": {"min_sci": 0.7}}`.
        origin
            Names the source of `overrides` in error messages.

        Raises
        ------
        SettingsError
            If a key is unknown or a value is invalid.
        """
        merged = msgspec.to_builtins(self)
        for section_name, section in overrides.items():
            if isinstance(section, dict):
                merged[section_name] = merged.get(section_name, {}) | section
            else:
                merged[section_name] = section  # the conversion reports that it is not a table
        return convert_to_struct(merged, Settings, origin)

    def with_labels(self, positive: Sequence[str], negative: Sequence[str]) -> Settings:
        """Return a copy in which only the markers `positive` and `negative` start trials, unless both are empty."""
        if not positive and not negative:
            return self
        return self.apply_overrides({"trials": {"positive": positive, "negative": negative, "unlabelled": ()}})


# The (section, key) pairs whose value is always a path.
_PATH_KEYS = (
    ("montage", "file"),
    ("session", "folder"),
    ("loop", "yoked_to"),
    ("access", "keys"),
    ("stimulus", "pictures"),
    ("stimulus", "norms"),
    ("stimulus", "exclude"),
    ("retrieval", "library"),
    ("retrieval", "models"),
    ("retrieval", "valence"),
)


def load_settings(path: Path | None, base: Settings | None = None) -> Settings:
    """Load a settings file. Its relative paths are resolved against its directory.

    Parameters
    ----------
    path
        The TOML file. None returns `base`.
    base
        The values of the keys that the file does not set. None uses the defaults.

    Raises
    ------
    SettingsError
        If the file cannot be read, or has an unknown key or an invalid value.
    """
    base = base or Settings()
    if path is None:
        return base
    overrides = read_toml(path)
    base.apply_overrides(overrides, path)  # validates the types, on which `_resolve_paths` relies
    _resolve_paths(overrides, path.parent)
    return base.apply_overrides(overrides, path)


def _resolve_paths(overrides: dict[str, Any], directory: Path) -> None:
    """Make every path in `overrides` absolute, in place. The names of built-in choices are left unchanged."""

    def resolve_path(text: str) -> str:
        expanded = os.path.expanduser(text)  # noqa: PTH111 (`Path.expanduser` raises for an unknown user)
        return str((directory / expanded).absolute())

    for section, key in _PATH_KEYS:
        if key in overrides.get(section, {}):
            overrides[section][key] = resolve_path(overrides[section][key])
    stimulus = overrides.get("stimulus", {})
    if "paradigm" in stimulus and stimulus["paradigm"].lower() not in BUILT_IN_PARADIGMS:
        stimulus["paradigm"] = resolve_path(stimulus["paradigm"])
    retrieval = overrides.get("retrieval", {})
    if retrieval.get("saliency", "").endswith(".onnx"):
        retrieval["saliency"] = resolve_path(retrieval["saliency"])
    decoder = overrides.get("decoder", {})
    if "priors" in decoder:
        decoder["priors"] = [name if name == SHIPPED_PRIOR_NAME else resolve_path(name) for name in decoder["priors"]]
