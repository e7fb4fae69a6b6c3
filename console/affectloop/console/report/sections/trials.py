"""The report's sections that list the sessions and the outcomes of their trials."""

from collections import Counter
from collections.abc import Sequence

from affectloop.console.loaders.stored_sessions import UNFINISHED_REASON, TrialRecord
from affectloop.console.report.blocks import Headline, ReportBlock, TableBlock, TextBlock, format_minutes_seconds
from affectloop.console.report.session_data import SessionData
from affectloop.core.session.directory import SessionInfo

LOSS_DESCRIPTIONS = {
    "warming_up": "It began during a warm-up",
    "signal_gap": "The signal had a hole",
    "no_signal": "The signal had stopped, or had no light",
    "incomplete": "The recording ended first",
    "clock": "Its marker's clock and the signal's disagreed",
    "poor_signal": "Too few channels were good",
    "artefact": "HbO spanned more than the settings allow",
    "too_short": "The picture was shown for under 12 s",
    "interrupted": "The picture was skipped or taken away",
    "overlap": "Another trial began within its window of -5 to 12 s",
    "bad_segment": "The recording marks a part of its window as bad",
    "mismatch": "The signal did not fit the montage or its own labels",
    "processing_error": "Processing raised an exception; the session's log has it",
    "untrained": "The model had too few labels yet; the signal is usable",
    "no_decoder": "The decoder did not answer in time; the signal is usable",
    UNFINISHED_REASON: "The journal stops before its outcome",
}


def build_trial_headlines(sessions: Sequence[SessionData]) -> list[Headline]:
    """Return the number of decoded trials as a headline."""
    trials = [trial for session in sessions for trial in session.trials]
    return [Headline(_format_decoded_count(trials), "trials decoded")]


def build_sessions_section(sessions: Sequence[SessionData]) -> list[ReportBlock]:
    """List the sessions, with a caution about those that did not end normally or have no participant id."""
    header = ["Name", "Session", "Started", "Kind", "Length", "Channels", "Decoded"]
    rows = [_build_session_row(session) for session in sessions]
    cautions = [TextBlock(caution, is_caution=True) for caution in _collect_cautions(sessions)]
    return [TableBlock("", header, rows), *cautions]


def build_losses_section(sessions: Sequence[SessionData]) -> list[ReportBlock]:
    """Count the trials by outcome and label. Then list a single session's trials, or each session's rejections."""
    trials = [trial for session in sessions for trial in session.trials]
    if not trials:
        return [TextBlock("There are no trials.")]
    outcome_table = _build_outcome_table(trials)
    if len(sessions) == 1:
        header = ["Trial", "Onset", "Picture", "Label", "Arousal", "Rating", "Good channels", "P(positive)", "Lost as"]
        rows = [_build_trial_row(trial) for trial in trials]
        return [outcome_table, TableBlock("Every trial", header, rows, is_collapsed=True)]
    return [outcome_table, _build_session_losses_table(sessions)]


def _format_decoded_count(trials: Sequence[TrialRecord]) -> str:
    decoded_count = sum(not trial.rejection_reason for trial in trials)
    return f"{decoded_count} of {len(trials)}"


def _build_session_row(session: SessionData) -> list[object]:
    info = session.stored_session.info
    start_time = info.started[: len("YYYY-MM-DDThh:mm")].replace("T", " ")
    duration_s = float(session.quality_times_s[-1]) if len(session.quality_times_s) else None
    return [
        session.name,
        info.id,
        start_time,
        _describe_session_kind(info),
        format_minutes_seconds(duration_s),
        info.channels,
        _format_decoded_count(session.trials),
    ]


def _describe_session_kind(info: SessionInfo) -> str:
    if info.reanalysis:
        kind = "re-analysis"
    elif info.replay_of:
        kind = "replay"
    else:
        kind = "live"
    return f"simulated, {kind}" if info.simulated else kind


def _collect_cautions(sessions: Sequence[SessionData]) -> list[str]:
    cautions = []
    for session in sessions:
        state = session.stored_session.info.state
        if state == "interrupted":
            cautions.append(f"{session.name} was interrupted before anybody ended it. Its alarms give the cause.")
        elif state != "ended":
            cautions.append(
                f"{session.name} has not ended: it crashed, or is still running. This is what it has written."
            )
    anonymous_count = sum(not session.stored_session.info.participant for session in sessions)
    if len(sessions) > 1 and anonymous_count:
        cautions.append(f"Sessions that name no participant ({anonymous_count}) are each taken for a different person.")
    return cautions


def _count_rejections(trials: Sequence[TrialRecord]) -> list[tuple[str, int]]:
    """Return (rejection reason, trial count), most frequent first."""
    return Counter(trial.rejection_reason for trial in trials if trial.rejection_reason).most_common()


def _build_outcome_table(trials: Sequence[TrialRecord]) -> TableBlock:
    """Count `trials` by label, in one row for the decoded trials and one for each rejection reason."""
    rejection_reasons = [reason for reason, _ in _count_rejections(trials)]
    rows = []
    for reason in (None, *rejection_reasons):
        label_counts = Counter(trial.label for trial in trials if trial.rejection_reason == reason)
        trial_count = label_counts.total()
        outcome = reason or "decoded"
        row = [
            outcome.replace("_", " ").capitalize(),
            label_counts["positive"],
            label_counts["negative"],
            label_counts[None],
            f"{trial_count} ({trial_count / len(trials):.0%})",
            LOSS_DESCRIPTIONS.get(outcome, "It has a probability"),
        ]
        rows.append(row)
    return TableBlock("", ["Outcome", "Positive", "Negative", "No label", "All", "Meaning"], rows)


def _build_session_losses_table(sessions: Sequence[SessionData]) -> TableBlock:
    rows = []
    for session in sessions:
        losses = [f"{count} {reason.replace('_', ' ')}" for reason, count in _count_rejections(session.trials)]
        if losses:
            rows.append([session.name, ", ".join(losses)])
    return TableBlock("Losses by session", ["Name", "Lost"], rows, is_collapsed=True)


def _build_trial_row(trial: TrialRecord) -> list[object]:
    latest_outcome = trial.outcome or trial.epoch
    good_channel_fraction = latest_outcome.quality if latest_outcome else None
    rejection_detail = latest_outcome.detail if latest_outcome else None
    return [
        trial.number,
        format_minutes_seconds(trial.start_event.onset_s),
        trial.image,
        trial.label,
        trial.arousal,
        trial.viewing.rating if trial.viewing else None,
        None if good_channel_fraction is None else f"{good_channel_fraction:.0%}",
        None if trial.p_positive is None else f"{trial.p_positive:.2f}",
        rejection_detail or trial.rejection_reason,
    ]
