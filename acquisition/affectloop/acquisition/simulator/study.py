"""Schedule the trials of the first paper's study for a simulated participant, and generate its signal in blocks."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from affectloop.acquisition.simulator.signal_model import SignalModel
from affectloop.acquisition.stages.chunk import Chunk
from affectloop.core.array_types import Float64Array
from affectloop.core.cap_templates import build_brite24_layout
from affectloop.core.errors import SettingsError
from affectloop.core.events import Arousal, Label
from affectloop.core.markers import Marker, Onset
from affectloop.core.montage import Montage

NOMINAL_RATE_HZ = 50.0
TRUE_RATE_HZ = 49.95
BLOCK_SAMPLE_COUNT = 250  # samples generated at a time
REST_S = 60.0
MAX_TRIALS = 2000
CONDITIONS: dict[str, tuple[Label, Arousal]] = {
    "HAPV": ("positive", "high"),
    "HANV": ("negative", "high"),
    "LAPV": ("positive", "low"),
    "LANV": ("negative", "low"),
}

_MAX_EFFECT = 100
_TRANSMITTER_COUNT = 10
_ONSET_INTERVAL_RANGE_S = (22, 28)
_MIN_SIGNAL_AFTER_LAST_ONSET_S = 15


@dataclass(frozen=True)
class SimulatedTrial:
    """A scheduled image. `onset_s` counts from the first sample, and `condition` is a key of `CONDITIONS`."""

    onset_s: float
    condition: str
    marker: Onset


class SimulatedBlock(NamedTuple):
    """Consecutive samples of base-10 optical density, and the markers among them with their times in seconds."""

    density: Chunk
    markers: list[tuple[float, Marker]]


def check_simulation_parameters(trial_count: int, seed: int, effect: float) -> None:
    """Raise SettingsError if `trial_count`, `seed` or `effect` is outside the range that `SimulatedStudy` accepts."""
    if not (1 <= trial_count <= MAX_TRIALS and seed >= 0 and 0 <= effect <= _MAX_EFFECT):
        raise SettingsError(
            f"A simulation takes 1 to {MAX_TRIALS} trials, a seed from 0, and an effect from 0 to {_MAX_EFFECT}. "
            f"Got trials = {trial_count}, seed = {seed} and effect = {effect:g}."
        )


class SimulatedStudy:
    """A simulated participant and device, with a trial schedule that is fixed in advance.

    After a minute's rest the images come 22 to 28 s apart, balanced over the four conditions and shuffled.

    Parameters
    ----------
    trial_count
        From 1 to `MAX_TRIALS`.
    seed
        Determines the participant, the device, the schedule and all noise. At least 0.
    effect
        Scales the responses to valence and arousal, from 0 to 100. At 1, the paper's model scores as the paper reports.

    Attributes
    ----------
    montage
        The Brite-24 montage.
    led_wavelengths_nm : shape (transmitter, 2)
        Each transmitter's shorter and longer wavelength.
    is_long_led_first
        Whether the device numbers the longer wavelength's LED of a transmitter first.
    trials
        The schedule, in order of onset.
    sample_count
        The length of the signal, a multiple of `BLOCK_SAMPLE_COUNT`.

    Raises
    ------
    SettingsError
        If a parameter is out of range.
    """

    def __init__(self, trial_count: int = 40, seed: int = 0, effect: float = 1.0) -> None:
        check_simulation_parameters(trial_count, seed, effect)
        self.seed = seed
        self.effect = effect
        self.montage: Montage = build_brite24_layout().build_montage()
        rng = np.random.default_rng([seed, 0])
        # A transmitter's two LEDs deviate from their nominal wavelengths, and devices differ in the LEDs' order.
        shorter_nm = rng.integers(756, 765, _TRANSMITTER_COUNT)
        longer_nm = rng.integers(841, 862, _TRANSMITTER_COUNT)
        self.led_wavelengths_nm = np.column_stack([shorter_nm, longer_nm]).astype(np.float64)
        self.is_long_led_first = bool(rng.integers(2))
        self.trials = _schedule_trials(trial_count, rng)
        min_duration_s = self.trials[-1].onset_s + _MIN_SIGNAL_AFTER_LAST_ONSET_S
        block_count = math.ceil(min_duration_s * TRUE_RATE_HZ / BLOCK_SAMPLE_COUNT)
        self.sample_count = block_count * BLOCK_SAMPLE_COUNT

    @property
    def wavelengths_nm(self) -> Float64Array:
        """Each channel's shorter and longer wavelength, shape (channel, 2)."""
        return self.led_wavelengths_nm[[channel.source - 1 for channel in self.montage.channels]]

    def create_signal_model(self) -> SignalModel:
        """Return the participant's signal model in its initial state, without any stimulus."""
        rng = np.random.default_rng([self.seed, 1])
        return SignalModel(self.montage, self.wavelengths_nm, TRUE_RATE_HZ, rng, self.effect)

    def generate_blocks(self) -> Iterator[SimulatedBlock]:
        """Yield the whole study in blocks of `BLOCK_SAMPLE_COUNT` samples. Every call yields the same blocks."""
        signal_model = self.create_signal_model()
        upcoming_trials = deque(self.trials)
        for start_index in range(0, self.sample_count, BLOCK_SAMPLE_COUNT):
            stop_index = start_index + BLOCK_SAMPLE_COUNT
            times_s = np.arange(start_index, stop_index) / TRUE_RATE_HZ
            next_block_s = stop_index / TRUE_RATE_HZ
            markers: list[tuple[float, Marker]] = []
            while upcoming_trials and upcoming_trials[0].onset_s < next_block_s:
                trial = upcoming_trials.popleft()
                label, arousal = CONDITIONS[trial.condition]
                valence = 1 if label == "positive" else -1
                signal_model.add_stimulus(trial.onset_s, valence, arousal)
                markers.append((trial.onset_s, trial.marker))
            density = signal_model.generate_density(times_s)
            yield SimulatedBlock(Chunk(times_s, density), markers)


def _schedule_trials(trial_count: int, rng: np.random.Generator) -> list[SimulatedTrial]:
    intervals_s = rng.uniform(*_ONSET_INTERVAL_RANGE_S, trial_count - 1)
    onsets_s = REST_S + np.concatenate([[0], np.cumsum(intervals_s)])
    balanced_conditions = np.resize(list(CONDITIONS), trial_count)
    conditions = rng.permutation(balanced_conditions).tolist()
    trials = []
    for trial_number, (onset_s, condition) in enumerate(zip(onsets_s, conditions, strict=True), 1):
        label, arousal = CONDITIONS[condition]
        marker = Onset(f"simulated-{trial_number:03}.png", label, arousal)
        trials.append(SimulatedTrial(round(float(onset_s), 3), condition, marker))
    return trials
