"""`affectloop demo`: index the demo's images, plan a session, and play a simulated participant into it over LSL."""

import contextlib
import hashlib
import math
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from msgspec.structs import replace
from platformdirs import user_cache_path

from affectloop.acquisition import TRUE_RATE_HZ, Record, SimulatedStudy
from affectloop.console.demo.simulated_participant import SimulatedParticipant
from affectloop.console.demo.simulated_preferences import assign_image_clusters, simulate_true_valences
from affectloop.console.demo.synthetic_images import MOTIF_RENDERERS, NORMS_FILE_NAME, write_synthetic_images
from affectloop.console.loaders.initial_model import prepare_initial_model
from affectloop.console.observer import CompositeObserver, SessionObserver
from affectloop.console.workflows.closed_loop_plan import list_usable_images, open_library, plan_loop
from affectloop.console.workflows.lsl_playback import Playback, run_lsl_playback
from affectloop.core.bus.protocol import PublishRequest
from affectloop.core.bus.request_client import BusRequestClient
from affectloop.core.config.settings import RetrievalSettings, Settings
from affectloop.core.errors import LibraryError, SettingsError
from affectloop.core.events import Command, Event, Glance, Order, Recommendation
from affectloop.core.session.directory import SessionInfo, check_directory_unused, create_session_info
from affectloop.retrieval import SHIPPED_VALENCE_MODEL_PATH, Searcher, index_directory, resolve_head_path
from affectloop.stimulus import KEY_BY_ACTION, QUIT_KEY, Paradigm, generate_trial_order, load_paradigm

_MEAN_TRIAL_DURATION_S = 25.1  # for the progress bar
_REST_DURATION_S = 25.0  # with the instruction, the rest then ends about when the warm-up does
_RECOMMENDATION_TIMEOUT_S = 30.0
_TRIALS_PER_BLOCK = 20
_MAX_PAUSED_SPEED = 10  # a pause has no end in simulated time, so at unlimited speed its signal would fill the disk
# Compiles the kernels in parallel with the indexing. Acquisition would compile them only afterwards, on one core.
_JIT_WARMUP_COMMAND = [
    sys.executable,
    "-P",
    "-c",
    "from affectloop.acquisition.jit_warmup import compile_kernels as run; run()",
]


@dataclass(frozen=True)
class DemoOptions:
    """The options of `affectloop demo`.

    Attributes
    ----------
    trial_count
        The number of images to show.
    seed
        Determines the participant, the signal and the trial order.
    effect_size
        Scales the simulated response to valence.
    speed
        The playback speed as a multiple of real time, or infinity for the maximum.
    policy
        The loop's policy. None means `loop.policy` from the settings, or "steer" if that is "off".
    image_directory, norms_path
        A lab's images and their norms, which must be given together. By default, synthetic images are generated.
    """

    trial_count: int = 40
    seed: int = 0
    effect_size: float = 1.0
    speed: float = 10.0
    policy: str | None = None
    image_directory: Path | None = None
    norms_path: Path | None = None


class DemoPlan(NamedTuple):
    """A simulated session's metadata, its paradigm and its trial order."""

    info: SessionInfo
    paradigm: Paradigm
    order: Order


class _DemoPaths(NamedTuple):
    """The demo's cache, the library in it, and the images and norms, which are in it unless they are a lab's."""

    cache_directory: Path
    library_directory: Path
    image_directory: Path
    norms_path: Path


def run_demo(
    settings: Settings,
    options: DemoOptions | None = None,
    output_directory: Path | None = None,
    observer: SessionObserver | None = None,
    stop_event: threading.Event | None = None,
) -> Path:
    """Run a session with a simulated participant and a simulated Brite-24, and return its directory.

    Parameters
    ----------
    settings
        The lab's settings, which `prepare_demo_settings` adapts.
    options
        The demo's options, or None for the defaults.
    output_directory
        The session's directory, which must be unused. By default it is created under `session.folder`.
    observer
        Receives the progress, the notes and the events.
    stop_event
        Setting it ends the demo.
    """
    options = options or DemoOptions()
    observer = observer or SessionObserver()
    stop_event = stop_event or threading.Event()
    study = SimulatedStudy(options.trial_count, options.seed, options.effect_size)
    if output_directory:
        check_directory_unused(output_directory)
    settings = prepare_demo_settings(settings, options, observer, stop_event)
    with contextlib.closing(open_library(settings)) as opened_library:
        library = opened_library.get_searcher().library
        plan = plan_demo(settings, study, opened_library.get_searcher())
        session_directory = output_directory or Path(settings.session.folder) / f"simulated-{plan.info.id}"
        driver = _SimulationDriver(plan.info, options.speed)
        cluster_labels = assign_image_clusters(library)
        true_valences = simulate_true_valences(library, cluster_labels, options.seed)
        participant = SimulatedParticipant(study, library, true_valences, settings.signal.warm_up_s, driver)
        expected_duration_s = plan.paradigm.rest_s + options.trial_count * _MEAN_TRIAL_DURATION_S
        sample_count = round(expected_duration_s * TRUE_RATE_HZ)
        with contextlib.closing(driver.generate_records(participant, plan.paradigm, plan.order)) as records:
            run_lsl_playback(
                session_directory,
                plan.info,
                prepare_initial_model(plan.info),
                Playback(records, sample_count, options.speed),
                CompositeObserver(observer, driver),
                stop_event,
            )
    return session_directory


def prepare_demo_settings(
    settings: Settings, options: DemoOptions, observer: SessionObserver, stop_event: threading.Event
) -> Settings:
    """Create or update the demo's image library in the user's cache, and return settings that use it.

    The demo has a library of its own so that a lab's library gets no simulated trials.

    Parameters
    ----------
    settings
        The lab's settings. The result has the default source and montage, the IAPS paradigm and the demo's images.
    options
        The demo's options.
    observer
        Receives the progress of the indexing, and its notes.
    stop_event
        Setting it interrupts the indexing.

    Raises
    ------
    SettingsError
        If only one of `options.image_directory` and `options.norms_path` is given.
    LibraryError
        If the cache cannot be written, or the indexing is interrupted.
    """
    if bool(options.image_directory) != bool(options.norms_path):
        raise SettingsError("Give --pictures and --norms together: the calibration needs rated images.")
    retrieval_settings = RetrievalSettings(device=settings.retrieval.device, models=settings.retrieval.models)
    paths = _locate_demo_files(options, retrieval_settings)
    settings = _build_demo_settings(settings, options, retrieval_settings, paths)
    _update_demo_library(settings, options, paths, observer, stop_event)
    return settings


def _compute_images_per_motif(trial_count: int) -> int:
    """Return 10, doubled until the trials use at most 60% of the images. Similar counts thus share a cached library."""
    doubling_count = math.ceil(math.log2(trial_count / (6 * len(MOTIF_RENDERERS))))
    return int(10 * 2 ** max(0, doubling_count))


def _locate_demo_files(options: DemoOptions, retrieval_settings: RetrievalSettings) -> _DemoPaths:
    """Return the demo's paths. The cache directory's name is a hash of the image set's identity and of the models."""
    images_per_motif = _compute_images_per_motif(options.trial_count)
    saliency_model_bytes = resolve_head_path(retrieval_settings.saliency).read_bytes()
    model_bytes = saliency_model_bytes + SHIPPED_VALENCE_MODEL_PATH.read_bytes()
    if options.image_directory and options.norms_path:
        image_set_key = repr((options.image_directory.resolve(), options.norms_path.resolve()))
    else:
        image_set_key = repr(images_per_motif)
    digest = hashlib.sha256(image_set_key.encode() + model_bytes).hexdigest()
    cache_directory = user_cache_path("affectloop") / f"demo-{digest[:12]}"
    return _DemoPaths(
        cache_directory=cache_directory,
        library_directory=cache_directory / "library",
        image_directory=options.image_directory or cache_directory / "pictures",
        norms_path=options.norms_path or cache_directory / "pictures" / NORMS_FILE_NAME,
    )


def _build_demo_settings(
    settings: Settings, options: DemoOptions, retrieval_settings: RetrievalSettings, paths: _DemoPaths
) -> Settings:
    """Return `settings` with the simulated device, and with the demo's loop, images and library."""
    defaults = Settings()
    synthetic_stimulus_settings = replace(defaults.stimulus, norms_scale=(-1, 1))
    stimulus_settings = settings.stimulus if options.image_directory else synthetic_stimulus_settings
    default_policy = "steer" if settings.loop.policy == "off" else settings.loop.policy
    max_calibration_count = max(4, options.trial_count // 2)
    loop_overrides = {
        "policy": options.policy or default_policy,
        "calibration": min(settings.loop.calibration, max_calibration_count),
    }
    return replace(
        settings.apply_overrides({"loop": loop_overrides}),
        source=defaults.source,
        montage=defaults.montage,
        stimulus=replace(
            stimulus_settings,
            paradigm="iaps",
            pictures=str(paths.image_directory.absolute()),
            norms=str(paths.norms_path.absolute()),
        ),
        retrieval=replace(retrieval_settings, library=str(paths.library_directory)),
    )


def _update_demo_library(
    settings: Settings, options: DemoOptions, paths: _DemoPaths, observer: SessionObserver, stop_event: threading.Event
) -> None:
    """Draw the synthetic images if they are needed and missing, and index the images, under the cache's file lock."""

    def report_progress(completed_count: int, total_count: int) -> None:
        observer.on_progress(completed_count / total_count)

    try:
        paths.cache_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(paths.cache_directory / "demo.lock"), contextlib.ExitStack() as background_processes:
            if not paths.library_directory.exists():
                observer.on_note("Indexing the demo's pictures. The library is kept for next time.")
                background_processes.enter_context(subprocess.Popen(_JIT_WARMUP_COMMAND, stderr=subprocess.DEVNULL))
            if not options.image_directory and not paths.norms_path.exists():
                write_synthetic_images(paths.image_directory, _compute_images_per_motif(options.trial_count))
            indexing_report = index_directory(
                paths.image_directory,
                paths.library_directory,
                settings,
                paths.norms_path,
                progress=report_progress,
                stop_event=stop_event,
            )
    except OSError as error:
        raise LibraryError(
            f"Cannot store the demo's images in {paths.cache_directory}: {error.strerror}. Free some space there."
        ) from error
    if not indexing_report.finished:
        raise LibraryError("Stopped while indexing. The same command resumes.")
    for note in indexing_report.notes:
        observer.on_note(note)


def plan_demo(settings: Settings, study: SimulatedStudy, searcher: Searcher) -> DemoPlan:
    """Plan a simulated session.

    Parameters
    ----------
    settings
        The result of `prepare_demo_settings`.
    study
        The number of trials, the seed, the effect size and the montage.
    searcher
        The searcher of the demo's library, from which the images are selected.
    """
    trial_count = len(study.trials)
    session_info = create_session_info(settings, study.montage)
    block_count = max(1, round(trial_count / _TRIALS_PER_BLOCK))
    paradigm = replace(load_paradigm("iaps"), pictures=trial_count, blocks=block_count, rest_s=_REST_DURATION_S)
    session_info.simulated = True
    session_info.seed = study.seed
    session_info.effect = study.effect
    if settings.loop.policy == "off":
        images = list_usable_images(settings, searcher.library, valence_floor=-1.0)
        planned_trials = generate_trial_order(images, paradigm, study.seed)
    else:
        session_info.loop = plan_loop(settings, paradigm, searcher, participant_id=None, seed=study.seed)
        planned_trials = session_info.loop.slots
    order = Order(paradigm="iaps", seed=study.seed, first_trial=1, start_at=1, slots=planned_trials)
    return DemoPlan(session_info, paradigm, order)


class _SimulationDriver(SessionObserver):
    """Connect a `SimulatedParticipant` to the session, as its `SimulationEnvironment` and the session's observer.

    The participant runs in its own thread. A queue of one record keeps it at most a simulated second ahead of the LSL
    player. `_state_changed` guards the state that the observer's methods pass to that thread.
    """

    def __init__(self, session_info: SessionInfo, speed: float) -> None:
        self._session_info = session_info
        self._speed = speed
        self._record_queue: queue.Queue[Record | None] = queue.Queue(1)
        self._state_changed = threading.Condition()
        self._is_ending = False
        self._recommendations: dict[int, str | None] = {}
        self._pending_keys: list[str] = []

    def generate_records(
        self, participant: SimulatedParticipant, paradigm: Paradigm, order: Order
    ) -> Generator[Record]:
        """Run `participant` in a thread, and yield its records. Closing the generator makes the participant quit."""
        settings = self._session_info.settings

        def run_participant() -> None:
            try:
                self._request_client = BusRequestClient(settings.bus.address, settings.access.keys)
                with contextlib.closing(self._request_client):
                    participant.run(paradigm, order)
            finally:
                self._record_queue.put(None)

        with ThreadPoolExecutor(1) as pool:
            participant_future = pool.submit(run_participant)
            records = iter(self._record_queue.get, None)
            try:
                for record in records:  # noqa: UP028 (closing this must not close `records`)
                    yield record
            finally:
                self.on_session_ending()
                for _ in records:  # unblocks the participant's thread until it has ended
                    pass
            participant_future.result()

    def on_event(self, event: Event) -> None:
        """Store a recommendation or an operator's command for the participant's thread."""
        with self._state_changed:
            if isinstance(event, Recommendation):
                self._recommendations[event.trial] = event.image
            elif isinstance(event, Command) and event.action in KEY_BY_ACTION:
                self._pending_keys.append(KEY_BY_ACTION[event.action])
            self._state_changed.notify_all()

    def on_session_ending(self) -> None:
        """Make the participant quit, and end its wait for a recommendation."""
        with self._state_changed:
            self._is_ending = True
            self._state_changed.notify_all()

    def send_record(self, record: Record) -> None:
        """Queue `record` for the player, blocking while the queue is full."""
        self._record_queue.put(record)

    def wait_for_recommendation(self, trial: int) -> str | None:
        """Return the image that is recommended for `trial`, or None after a timeout, which is not waited for again."""
        with self._state_changed:
            self._state_changed.wait_for(
                lambda: trial in self._recommendations or self._is_ending, _RECOMMENDATION_TIMEOUT_S
            )
            return self._recommendations.setdefault(trial, None)

    def read_operator_keys(self, is_paused: bool) -> list[str]:
        """Return the operator's commands since the last call as keys, or the quit key if the session is ending."""
        if is_paused and self._speed > _MAX_PAUSED_SPEED:
            time.sleep(SimulatedParticipant.frame_interval_s / _MAX_PAUSED_SPEED)
        with self._state_changed:
            keys = self._pending_keys
            self._pending_keys = []
        return [QUIT_KEY] if self._is_ending else keys

    def publish_gaze_position(self, trial: int, x: float, y: float) -> None:
        """Publish the gaze position on the bus, except at unlimited speed."""
        if self._speed < math.inf:
            glance = Glance(session=self._session_info.id, trial=trial, x=x, y=y)
            self._request_client.send_nowait(PublishRequest(glance))
