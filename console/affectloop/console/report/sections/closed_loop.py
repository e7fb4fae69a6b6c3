"""The report's section on the closed loop: which images it recommended, and why."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from affectloop.console.loaders.stored_sessions import StoredSession
from affectloop.console.report.blocks import FigureBlock, ReportBlock, TableBlock, TextBlock
from affectloop.console.report.session_data import SessionData
from affectloop.console.report.svg import FULL_WIDTH_PX, SvgChart, compute_ticks
from affectloop.core.events import Order, Recommendation, Role, Unblinding, Viewing

_SUMMARY_HEADER = (
    "Name",
    "Policy",
    "Calibration",
    "Probe",
    "Chosen",
    "As recommended",
    "Late",
    "Refused",
    "Believed valence",
    "Rating of chosen",
)


def build_closed_loop_section(sessions: Sequence[SessionData]) -> list[ReportBlock]:
    """Summarise each closed-loop session. For a single session, also show every recommendation."""
    closed_loop_sessions = [session for session in sessions if _is_closed_loop(session)]
    if not closed_loop_sessions:
        return [TextBlock("No closed loop chose the pictures.")]
    caption = "Trials by role. Where a choice was late or refused, the planned picture was shown."
    rows = [_build_summary_row(session) for session in closed_loop_sessions]
    blocks: list[ReportBlock] = [TableBlock(caption, _SUMMARY_HEADER, rows)]
    blinded_flags = [session.stored_session.is_blinded for session in closed_loop_sessions]
    if any(blinded_flags):
        caution = "A blinded session's policy and reasons stay hidden until its plan is complete."
        blocks.append(TextBlock(caution, is_caution=True))
    if not all(blinded_flags):
        explanation = (
            "Believed valence is the loop's own belief about the pictures that it recommended, from −1 to 1. It "
            "is no measure of what was felt, and so no evidence that the loop worked."
        )
        blocks.append(TextBlock(explanation))
    if len(sessions) == 1:
        recommendations = _get_recommendations(sessions[0])
        blocks += _build_valence_figure(recommendations)
        blocks.append(_build_recommendation_table(sessions[0], recommendations))
    return blocks


def _is_closed_loop(session: SessionData) -> bool:
    """Return whether a loop ran or any trial has a role. A replay without the library has only the roles."""
    if session.stored_session.info.loop:
        return True
    return any(viewing.role for viewing in session.get_events(Viewing))


def _get_recommendations(session: SessionData) -> list[Recommendation]:
    """Return the recommendations: only trial and image while blinded, and the revealed ones after unblinding."""
    recommendations = session.get_events(Recommendation)
    if session.stored_session.is_blinded:
        return [Recommendation(trial=event.trial, image=event.image) for event in recommendations]
    unblinding_events = session.get_events(Unblinding)
    if unblinding_events:
        return unblinding_events[0].recommendations
    return recommendations


def _build_summary_row(session: SessionData) -> list[object]:
    role_counts = _count_trials_by_role(session)
    choice_counts = Counter(trial.viewing.choice for trial in session.trials if trial.viewing)
    estimated_valences = [event.valence for event in _get_recommendations(session) if event.valence is not None]
    ratings = [viewing.rating for viewing in session.get_events(Viewing) if viewing.role == "chosen" and viewing.rating]
    return [
        session.name,
        _format_policy(session.stored_session),
        role_counts["calibration"],
        role_counts["probe"],
        role_counts["chosen"],
        choice_counts["recommended"],
        choice_counts["late"],
        choice_counts["refused"],
        f"{np.mean(estimated_valences):+.2f}" if estimated_valences else None,
        f"{np.mean(ratings):.1f}" if ratings else None,
    ]


def _count_trials_by_role(session: SessionData) -> Counter[Role | None]:
    """Count each trial under the role that the presenter reported, or else under its planned role."""
    loop_start = session.stored_session.info.loop
    slots = loop_start.slots if loop_start else []
    orders = session.get_events(Order)
    first_trial = orders[0].first_trial if orders else 1
    planned_roles = {trial_number: slot.role for trial_number, slot in enumerate(slots, first_trial)}
    role_counts: Counter[Role | None] = Counter()
    for trial in session.trials:
        reported_role = trial.viewing.role if trial.viewing else None
        role = reported_role or planned_roles.get(trial.number)
        role_counts[role] += 1
    return role_counts


def _format_policy(stored_session: StoredSession) -> str:
    if stored_session.policy == "steer":
        return f"steer to {stored_session.info.settings.loop.target:+g}"
    return stored_session.policy or "not known"


def _build_valence_figure(recommendations: Sequence[Recommendation]) -> list[ReportBlock]:
    """Plot each recommendation's estimated valence with one standard deviation. Return no block if none has one."""
    trial_numbers = [event.trial for event in recommendations if event.valence is not None]
    if not trial_numbers:
        return []
    trial_range = (trial_numbers[0] - 1, trial_numbers[-1] + 1)
    chart = SvgChart(
        "Believed valence of each recommendation",
        x_range=trial_range,
        y_range=(-1, 1),
        x_label="Trial",
        size_px=(FULL_WIDTH_PX, 220),
        x_ticks=compute_ticks(trial_range, is_integer=True),
    )
    chart.draw_line(trial_range, [0, 0], "rule")
    for event in recommendations:
        if event.valence is None:
            continue
        valence_sd = event.valence_sd or 0.0
        chart.draw_line([event.trial, event.trial], [event.valence - valence_sd, event.valence + valence_sd], "plain")
        chart.draw_markers(event.trial, event.valence, "plain")
    return [FigureBlock("With one standard deviation of the belief.", [chart.to_svg()])]


def _build_recommendation_table(session: SessionData, recommendations: Sequence[Recommendation]) -> TableBlock:
    choices_by_trial = {trial.number: trial.viewing.choice for trial in session.trials if trial.viewing}
    rows = []
    for event in recommendations:
        valence_text = None if event.valence is None else f"{event.valence:+.2f}"
        rows.append([event.trial, event.image, choices_by_trial.get(event.trial), valence_text, event.reason])
    header = ["Trial", "Picture", "Choice", "Believed valence", "Reason"]
    return TableBlock("Every recommendation", header, rows, is_collapsed=True)
