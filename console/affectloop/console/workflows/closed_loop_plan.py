"""Plan a closed loop before its session starts, or restore a stored session's plan for a replay.

The plan is the `LoopStart` in session.json: each trial's role and planned image, and the evidence of earlier sessions.
"""

import contextlib
import math
from pathlib import Path

from msgspec.structs import replace

from affectloop.core.bus.journal import read_journal
from affectloop.core.config.settings import LoopSettings, Settings
from affectloop.core.errors import AffectloopError, ImageError, SettingsError
from affectloop.core.events import Order, PlannedTrial, Role, Trial
from affectloop.core.features import TRIAL_S
from affectloop.core.images.exclusion_list import find_excluded_images
from affectloop.core.images.image_set import StimulusImage
from affectloop.core.images.norms import Norms, read_norms
from affectloop.core.session.directory import JOURNAL_FILE, LoopStart, SessionInfo, read_session_info
from affectloop.retrieval import LibrarySnapshot, OpenLibrary, Searcher, compute_allowed_rows, hash_earlier_trials
from affectloop.stimulus import Paradigm, generate_trial_order, load_paradigm

_PROBES_PER_BLOCK = 4  # one for each combination of valence and arousal


def open_library(settings: Settings) -> OpenLibrary:
    """Open the library that `retrieval.library` names. Raise a `SettingsError` if that setting is absent."""
    if not settings.retrieval.library:
        raise SettingsError(
            "A closed loop chooses from a library. Make one with `affectloop index`, and set retrieval.library in "
            "lab.toml to its directory."
        )
    return OpenLibrary(Path(settings.retrieval.library), settings.retrieval)


def plan_live_loop(settings: Settings, participant_id: str | None, seed: int) -> LoopStart:
    """Plan the closed loop of a live session, with the paradigm and the library that `settings` name.

    The parameters and errors are those of `plan_loop`. It is also an error if the loop would choose no image.
    """
    paradigm = load_paradigm(settings.stimulus.paradigm)
    with contextlib.closing(open_library(settings)) as library:
        loop_start = plan_loop(settings, paradigm, library.get_searcher(), participant_id, seed)
    if all(planned_trial.role != "chosen" for planned_trial in loop_start.slots):
        raise SettingsError(
            f"None of the paradigm's {len(loop_start.slots)} trials would show a chosen image. "
            f"Lower loop.calibration from {settings.loop.calibration} in lab.toml."
        )
    return loop_start


def restore_loop_start(original_info: SessionInfo, replay_info: SessionInfo) -> None:
    """Copy the plan of `original_info` to `replay_info`, with the digests of the library as it is now.

    The replay is marked as a re-analysis if the library or the loop's settings have changed. If the library cannot be
    opened, `replay_info` gets a note and no plan, so the replay only decodes.

    Raises
    ------
    SettingsError
        If the replay's policy is "sham" and the original session was not a sham.
    """
    assert original_info.loop
    try:
        with contextlib.closing(open_library(replay_info.settings)) as library:
            snapshot = library.get_searcher().library
            fingerprint = snapshot.fingerprint
            earlier_trials_digest = hash_earlier_trials(snapshot, original_info.loop.earlier)
    except AffectloopError as error:
        replay_info.notes.append(f"Its choices are not made again. {error}")
        return
    if replay_info.settings.loop.policy == "sham" and not original_info.loop.yoked:
        raise SettingsError(
            'loop.policy is "sham", but that session was not a sham, and a replay cannot show other images. '
            "Remove loop.policy from the replay's settings."
        )
    replay_info.loop = replace(original_info.loop, library_sha256=fingerprint, beliefs_sha256=earlier_trials_digest)
    if replay_info.loop != original_info.loop or replay_info.settings.loop != original_info.settings.loop:
        replay_info.reanalysis = True
        replay_info.notes.append(
            "The library or the loop's settings differ from that session's, so this is a re-analysis."
        )


def plan_loop(
    settings: Settings, paradigm: Paradigm, searcher: Searcher, participant_id: str | None, seed: int
) -> LoopStart:
    """Plan the trials of a closed loop, and check before the session starts that the plan can be carried out.

    Parameters
    ----------
    settings
        The loop's settings and the exclusion list.
    paradigm
        The number of trials and blocks, and the stimulus duration.
    searcher
        The library snapshot and its participant store.
    participant_id
        The participant whose earlier trials count, or None for no earlier trials.
    seed
        The seed for drawing the images of the calibration and probe trials.

    Raises
    ------
    SettingsError
        If the paradigm is unsuitable, or the session that a sham is yoked to cannot be repeated.
    ImageError
        If the library has too few usable images.
    """
    library = searcher.library
    loop_settings = settings.loop
    if paradigm.picture_s < TRIAL_S or not paradigm.pictures:
        raise SettingsError(
            f"A closed loop needs a fixed number of images of {TRIAL_S:g} s or more, and this paradigm shows "
            f"{paradigm.pictures or 'all'} images for {paradigm.picture_s:g} s. Set stimulus.paradigm to another."
        )
    excluded_names = _find_excluded_names(settings, library)
    images = list_usable_images(settings, library, loop_settings.floor)
    if loop_settings.policy == "sham":
        usable_names = {image.name for image in images}
        planned_trials, yoked_names = _read_yoked_plan(Path(loop_settings.yoked_to or ""), usable_names)
    else:
        planned_trials = _plan_trials(images, paradigm, loop_settings, seed)
        yoked_names = []
    earlier_ratios = _read_earlier_ratios(searcher, participant_id, loop_settings.pooled) if participant_id else []
    return LoopStart(
        slots=planned_trials,
        library_sha256=library.fingerprint,
        beliefs_sha256=hash_earlier_trials(library, earlier_ratios),
        earlier=earlier_ratios,
        excluded=excluded_names,
        yoked=yoked_names,
    )


def _read_earlier_ratios(searcher: Searcher, participant_id: str, pooled: bool) -> list[tuple[str, float]]:
    """Return the image name and the log likelihood ratio of each stored trial that counts for the participant."""
    trials = searcher.collect_earlier_trials(participant_id, pooled)
    entries = searcher.library.read_entries([trial.row for trial in trials])
    return [(entry.name, trial.log_likelihood_ratio) for entry, trial in zip(entries, trials, strict=True)]


def list_usable_images(settings: Settings, library: LibrarySnapshot, valence_floor: float) -> list[StimulusImage]:
    """List the images of `library` that reach `valence_floor` and that `settings` do not exclude, sorted by name.

    Each has its norms, if any, and an empty path.
    """
    excluded_names = _find_excluded_names(settings, library)
    allowed_rows = compute_allowed_rows(library, valence_floor, excluded_names)
    valences = [None if math.isnan(valence) else valence for valence in library.valence.tolist()]
    arousals = [None if math.isnan(arousal) else arousal for arousal in library.arousal.tolist()]
    return [
        StimulusImage(name, Path(), valences[row], arousals[row])
        for name, row in library.read_rows_by_name().items()
        if allowed_rows[row]
    ]


def _find_excluded_names(settings: Settings, library: LibrarySnapshot) -> list[str]:
    """Return the library names of the images that `stimulus.exclude` lists under the name of any of their files."""
    stimulus_settings = settings.stimulus
    if not stimulus_settings.exclude:
        return []
    norms = Norms()
    if stimulus_settings.norms:
        norms_path = Path(stimulus_settings.norms)
        norms = read_norms(norms_path, stimulus_settings.norms_scale, stimulus_settings.norms_columns)
    image_index, rows_by_path = library.file_index
    excluded_paths, _ = find_excluded_images(Path(stimulus_settings.exclude), image_index, norms.rows)
    excluded_rows = {rows_by_path[path] for path in excluded_paths}
    return [name for name, row in library.read_rows_by_name().items() if row in excluded_rows]


def _plan_trials(
    images: list[StimulusImage], paradigm: Paradigm, loop_settings: LoopSettings, seed: int
) -> list[PlannedTrial]:
    """Assign a role, a block and one of `images` to each trial. Only calibration and probe trials have labels."""
    if len(images) < paradigm.pictures:
        raise ImageError(
            f"The paradigm needs {paradigm.pictures} images, and only {len(images)} in the library are above "
            "loop.floor and not excluded. Add images, or give them norms."
        )
    roles = _assign_roles(paradigm.pictures, loop_settings)
    trials_by_role: dict[Role, list[PlannedTrial]] = {}
    for role in dict.fromkeys(roles):
        if role != "chosen":
            trials_by_role[role] = _draw_labelled_trials(images, paradigm, role, roles.count(role), loop_settings, seed)
            used_names = {planned_trial.image for planned_trial in trials_by_role[role]}
            images = [image for image in images if image.name not in used_names]
    # The planned image of a "chosen" trial is the fallback for a late recommendation. The most neutral images are used
    # for that, which also leaves those of stronger valence for the recommender.
    images = sorted(images, key=_measure_valence_strength)
    fallback_images = images[: roles.count("chosen")]
    trials_by_role["chosen"] = [PlannedTrial(image.name) for image in fallback_images]

    planned_trials = []
    for trial_index, role in enumerate(roles):
        planned_trial = trials_by_role[role].pop(0)
        block = trial_index * paradigm.blocks // len(roles) + 1
        planned_trials.append(replace(planned_trial, role=role, block=block))
    return planned_trials


def _assign_roles(trial_count: int, loop_settings: LoopSettings) -> list[Role]:
    """Return each trial's role: first the calibration, then chosen images with a probe every `probe_every` trials."""
    calibration_count = min(loop_settings.calibration, trial_count)
    roles: list[Role] = ["calibration"] * calibration_count
    for number in range(1, trial_count - calibration_count + 1):
        is_probe = loop_settings.probe_every != 0 and number % loop_settings.probe_every == 0
        roles.append("probe" if is_probe else "chosen")
    return roles


def _draw_labelled_trials(
    images: list[StimulusImage],
    paradigm: Paradigm,
    role: Role,
    trial_count: int,
    loop_settings: LoopSettings,
    seed: int,
) -> list[PlannedTrial]:
    """Draw `trial_count` of `images` at random, balanced by their norms. Probes are balanced in blocks of four.

    The draw is unbalanced only if the paradigm is, and the participant's ratings supply the labels.
    """
    block_count = math.ceil(trial_count / _PROBES_PER_BLOCK) if role == "probe" else 1
    is_balanced = paradigm.balanced or paradigm.ratings != "labels"
    role_paradigm = replace(paradigm, pictures=trial_count, blocks=block_count, balanced=is_balanced)
    try:
        return generate_trial_order(images, role_paradigm, seed)
    except ImageError as error:
        raise ImageError(
            f"The library has too few rated images of each valence and arousal above loop.floor for the {role} "
            f"trials. Index it with --norms, add images, or lower the floor from {loop_settings.floor:g}."
        ) from error


def _measure_valence_strength(image: StimulusImage) -> float:
    """Return the absolute valence of `image`, or infinity if it has no norm."""
    return math.inf if image.valence is None else abs(image.valence)


def _read_yoked_plan(session_directory: Path, usable_names: set[str]) -> tuple[list[PlannedTrial], list[str]]:
    """Return the planned trials of the session that a sham is yoked to, and the image that it showed in each."""
    loop_start = read_session_info(session_directory).loop
    if not loop_start:
        raise SettingsError(
            f"{session_directory} was not a closed loop. Set loop.yoked_to in lab.toml to a session that was."
        )
    images_by_trial = {}
    first_trial = 1
    for event in read_journal(session_directory / JOURNAL_FILE):
        if isinstance(event, Order):
            first_trial = event.first_trial
        elif isinstance(event, Trial) and event.image:
            images_by_trial[event.trial] = event.image
    last_trial = first_trial + len(loop_start.slots) - 1
    if last_trial not in images_by_trial:
        raise SettingsError(
            f"{session_directory} stopped before its last trial. Set loop.yoked_to to a session that is complete."
        )
    planned_names = [planned_trial.image for planned_trial in loop_start.slots]
    yoked_names = [images_by_trial.get(trial, name) for trial, name in enumerate(planned_names, first_trial)]
    for name in yoked_names + planned_names:
        if name not in usable_names:
            raise SettingsError(
                f"{session_directory} uses the image {name}, which is now excluded, below loop.floor or not in the "
                "library. Give the sham the same library, exclusion list and floor."
            )
    return loop_start.slots, yoked_names
