"""The workflows of `affectloop evaluate` and `affectloop calibrate`: read a cohort, then score it or store a prior."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from affectloop.console.loaders.cohort import Cohort, CohortReadOptions, read_cohort
from affectloop.console.loaders.settings_loader import load_checked_settings
from affectloop.core.dask_cluster import DaskCluster
from affectloop.core.errors import ModelError, TableError
from affectloop.core.participant_id import normalize_participant_id
from affectloop.core.session.feature_table import ParticipantTrials
from affectloop.decoder import (
    CohortScores,
    DecodingTarget,
    EvaluationConfig,
    ModelFile,
    ScoreDifference,
    build_model_header,
    compute_score_difference,
    compute_statistics_with_recordings,
    evaluate_cohort,
    is_scorable,
    load_initial_model,
    load_model_definition,
)


class OfflineComparison(msgspec.Struct):
    """The evaluation of the same trials and folds with features from the offline MNE pipeline.

    Attributes
    ----------
    scores
        The scores with the offline features.
    live_less_offline
        The scores with the live features minus those with the offline features.
    feature_correlation
        The median over the recordings of the correlation between the live and the offline features.
    """

    scores: dict[DecodingTarget, CohortScores]
    live_less_offline: dict[DecodingTarget, ScoreDifference]
    feature_correlation: float | None


class Evaluation(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The result of `affectloop evaluate`, which `--json` prints.

    Attributes
    ----------
    high_arousal, low_arousal, combined
        The valence scores for each subset of the trials. None if too few participants have both classes in it.
    model, protocol
        The values from the `EvaluationConfig`.
    simulated
        Whether the data is simulated.
    notes
        What was assumed or left out.
    offline
        The comparison that `--offline` requests.
    """

    high_arousal: CohortScores | None = None
    low_arousal: CohortScores | None = None
    combined: CohortScores
    model: str
    protocol: str
    simulated: bool
    notes: list[str]
    offline: OfflineComparison | None = None


def evaluate_inputs(
    input_paths: Sequence[Path],
    evaluation_config: EvaluationConfig | None = None,
    read_options: CohortReadOptions | None = None,
    cluster: DaskCluster | None = None,
) -> Evaluation:
    """Read a cohort and score a model on its held-out trials.

    Parameters
    ----------
    input_paths
        Feature tables, recordings, session directories or BIDS trees.
    evaluation_config
        The model and the validation scheme. None uses the defaults.
    read_options
        The settings file, the label overrides, and whether to run the offline pipeline too.
    cluster
        The Dask cluster to compute on. None computes on this machine.

    Raises
    ------
    AffectloopError
        If an input, the settings or a prior is invalid, or if the cohort has too few labelled trials.
    """
    evaluation_config = evaluation_config or EvaluationConfig()
    read_options = read_options or CohortReadOptions()
    definition = load_model_definition(evaluation_config.model)
    settings = load_checked_settings(read_options.config)
    decoder_settings = replace(settings.decoder, model=evaluation_config.model)
    cohort = read_cohort(input_paths, read_options, cluster)
    first_participant = cohort.live_participants[0]
    initial_model = load_initial_model(
        decoder_settings, first_participant.channels, cohort.signal_settings, cohort.positions_mm
    )
    if definition.uses_priors and not initial_model.participants:
        training_source = "the other participants here" if len(cohort.live_participants) > 1 else "nothing"
        no_prior_note = f"{definition.title} has no prior, so it learns from {training_source}."
        cohort.notes.append(" ".join([*initial_model.notes, no_prior_note]))
    else:
        cohort.notes.extend(initial_model.notes)
    scores = evaluate_cohort(cohort.live_participants, initial_model, evaluation_config, cluster)
    for target, target_scores in scores.items():
        if target_scores.left_out:
            participant_ids = ", ".join(target_scores.left_out)
            cohort.notes.append(f"Left out of {target}, with under two trials of a class: {participant_ids}.")
    offline = None
    if read_options.offline:
        offline_scores = evaluate_cohort(cohort.offline_participants, initial_model, evaluation_config, cluster)
        offline = _compare_with_offline(scores, offline_scores, cohort.offline_correlations)
    return Evaluation(
        high_arousal=scores.get("high_arousal"),
        low_arousal=scores.get("low_arousal"),
        combined=scores["combined"],
        model=evaluation_config.model,
        protocol=evaluation_config.protocol,
        simulated=first_participant.simulated,
        notes=cohort.notes,
        offline=offline,
    )


def _compare_with_offline(
    live_scores: dict[DecodingTarget, CohortScores],
    offline_scores: dict[DecodingTarget, CohortScores],
    feature_correlations: Sequence[float],
) -> OfflineComparison:
    differences = {
        target: compute_score_difference(live_scores[target], offline_scores[target]) for target in live_scores
    }
    median_correlation = statistics.median(feature_correlations) if feature_correlations else None
    return OfflineComparison(offline_scores, differences, median_correlation)


def calibrate(
    inputs: Sequence[Path], out: Path, read_options: CohortReadOptions | None = None, source: str | None = None
) -> list[str]:
    """Write a prior with the statistics of each participant who has two trials of each class.

    Parameters
    ----------
    inputs
        Feature tables, recordings, session directories or BIDS trees.
    out
        The model file to create.
    read_options
        The settings file and the label overrides.
    source
        The description of the data that sessions show in their notes. The default is the name of `out`.

    Returns
    -------
    list of str
        Notes on what was used, left out and written.

    Raises
    ------
    ModelError
        If `out` exists or cannot be written.
    TableError
        If no participant has two trials of each class.
    """
    if out.exists():
        raise ModelError(f"{out} already exists, and a model is never overwritten. Choose another --out.")
    cohort = read_cohort(inputs, read_options or CohortReadOptions())
    notes = list(cohort.notes)
    participants = []
    for participant in cohort.live_participants:
        if is_scorable(participant, "combined"):
            participants.append(participant)
        else:
            notes.append(f"Left out {participant.id}: under two trials of a class.")
    if not participants:
        first_id = cohort.live_participants[0].id
        raise TableError(f"A prior needs both classes, but {first_id} has under two trials of one. Check the labels.")
    prior = _build_prior(cohort, participants, source or out.name)
    _write_model_file(prior, out)
    participant_noun = "simulated participants" if prior.header.simulated else "participants"
    trial_count = sum(len(participant.condition_indices) for participant in participants)
    counts_text = f"{len(participants)} {participant_noun}, {trial_count} trials"
    notes.append(f"Wrote {out} ({counts_text}). Add it to decoder.priors in lab.toml.")
    return notes


def _build_prior(cohort: Cohort, participants: Sequence[ParticipantTrials], source: str) -> ModelFile:
    """Build a model file with the statistics of each of `participants` and of their recordings in `cohort`."""
    header = build_model_header(participants[0].channels, cohort.signal_settings, cohort.positions_mm)
    header = replace(header, source=source, simulated=participants[0].simulated)
    recordings_by_id = defaultdict(list)
    for recording in cohort.recordings:
        recordings_by_id[normalize_participant_id(recording.id)].append(recording)
    participant_statistics = [
        compute_statistics_with_recordings(participant, recordings_by_id[normalize_participant_id(participant.id)])
        for participant in participants
    ]
    return ModelFile(header, participant_statistics)


def _write_model_file(model_file: ModelFile, path: Path) -> None:
    """Create the file at `path` with access for its owner only, because it holds participants' data."""
    try:
        path.touch(0o600, exist_ok=False)
        path.write_bytes(model_file.to_bytes())
    except OSError as error:
        raise ModelError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from error
