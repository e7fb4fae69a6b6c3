"""`affectloop simulate`: replace OxySoft by the simulator, as an LSL stream or as a SNIRF file."""

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path

from affectloop.acquisition import LslPlayer, SimulatedStudy, generate_oxysoft_records, write_study_snirf
from affectloop.core.config.lsl_config import configure_lsl
from affectloop.core.config.settings import Settings


def write_simulated_recording(path: Path, trial_count: int, seed: int, effect: float) -> None:
    """Write a simulated study to the new SNIRF file `path`. The other parameters are those of `SimulatedStudy`."""
    write_study_snirf(SimulatedStudy(trial_count, seed, effect), path)


def stream_simulated_device(
    settings: Settings,
    trial_count: int,
    seed: int,
    effect: float,
    speed: float,
    with_markers: bool,
    print_status: Callable[[str], None],
    stop: threading.Event,
) -> None:
    """Stream a simulated study on LSL from the moment that a consumer connects. Blocks until it ends or `stop` is set.

    Parameters
    ----------
    settings
        Provides the stream's name, `source.stream`, and the LSL configuration.
    trial_count, seed, effect
        The parameters of `SimulatedStudy`.
    speed
        The playback speed, where 1 is real time.
    with_markers
        Whether to stream the trials' markers too.
    print_status
        Shows a line to the operator.
    stop
        Ends the playback early.
    """
    study = SimulatedStudy(trial_count, seed, effect)
    stream_name = settings.source.stream
    next(study.generate_blocks())  # compiles the simulator's kernels, which would otherwise stall the first samples
    configure_lsl(settings.lsl)
    print_status(
        f'A simulated "{stream_name}" is on LSL. It starts when a listener connects, such as `affectloop run`.'
    )
    with contextlib.closing(LslPlayer(speed, stop)) as player:
        player.play_records(generate_oxysoft_records(study, stream_name, with_markers))
