"""Render stored sessions as one HTML file that needs no script and no network, for `affectloop report`.

`session_data` reads the sessions, each module of `sections` turns them into `blocks`, and page.html lays those out.
"""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import jinja2

from affectloop.console.loaders.stored_sessions import StoredSession, select_sessions
from affectloop.console.report.blocks import ReportSection, format_count
from affectloop.console.report.sections import (
    closed_loop,
    decoding,
    gaze,
    haemodynamic_responses,
    settings_and_versions,
    signal_quality,
    timing_and_alarms,
    trials,
)
from affectloop.console.report.session_data import SessionData, read_session_data
from affectloop.core.errors import SessionError
from affectloop.core.io.atomic_write import write_atomically

_REPORT_FILE_PREFIX = b'<!doctype html>\n<html lang="en" data-generator="affectloop report">'
_SECTION_BUILDERS = (
    ("Sessions", trials.build_sessions_section),
    ("Trials and losses", trials.build_losses_section),
    ("Signal quality", signal_quality.build_quality_section),
    ("Responses", haemodynamic_responses.build_responses_section),
    ("Tests of valence", haemodynamic_responses.build_valence_tests_section),
    ("Decoding", decoding.build_decoding_section),
    ("Closed loop", closed_loop.build_closed_loop_section),
    ("Gaze", gaze.build_gaze_section),
    ("Timing", timing_and_alarms.build_timing_section),
    ("Alarms and notes", timing_and_alarms.build_alarms_section),
    ("Settings and versions", settings_and_versions.build_settings_section),
)
_template_environment = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(folders: Sequence[Path]) -> str:
    """Return the HTML of a report on one session or on a cohort. Several threads may call this at once.

    Parameters
    ----------
    folders
        Session directories, or directories that contain session directories.

    Raises
    ------
    SessionError
        If `folders` contains no session, or a session cannot be read.
    """
    stored_sessions, exclusion_notes = select_sessions(folders)
    return _render_page(stored_sessions, exclusion_notes)


def write_report(directories: Sequence[Path], output_path: Path) -> list[str]:
    """Write a report atomically to a file that only its owner can read.

    Parameters
    ----------
    directories
        Session directories, or directories that contain session directories.
    output_path
        The HTML file. Missing parent directories are created.

    Returns
    -------
    messages
        The lines to print: one for each excluded session, then a summary.

    Raises
    ------
    SessionError
        If a session cannot be read, or `output_path` cannot be written or exists and is not an earlier report.
    """
    try:
        _check_output_replaceable(output_path)
        stored_sessions, exclusion_notes = select_sessions(directories)
        html = _render_page(stored_sessions, exclusion_notes)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(output_path) as temporary_path:
            temporary_path.touch(mode=0o600, exist_ok=False)
            temporary_path.write_bytes(html.encode(errors="replace"))
    except OSError as error:
        raise SessionError(f"Cannot write {output_path}: {error.strerror}. Choose another --out.") from error
    session_noun = "SIMULATED session" if stored_sessions[0].info.simulated else "session"
    summary = f"Wrote {output_path}, on {format_count(len(stored_sessions), session_noun)}."
    return [*exclusion_notes, summary]


def _check_output_replaceable(output_path: Path) -> None:
    """Raise `SessionError` if `output_path` exists and is not an earlier report."""
    if output_path.is_file():
        with output_path.open("rb") as file:
            if file.read(len(_REPORT_FILE_PREFIX)) == _REPORT_FILE_PREFIX:
                return
    if output_path.exists():
        raise SessionError(f"{output_path} already exists, and is not an earlier report. Choose another --out.")


def _render_page(stored_sessions: list[StoredSession], exclusion_notes: list[str]) -> str:
    """Read the sessions, build the headlines and all sections, and fill in the template."""
    sessions = read_session_data(stored_sessions)
    headlines = [
        *trials.build_trial_headlines(sessions),
        *signal_quality.build_quality_headlines(sessions),
        *decoding.build_decoding_headlines(sessions),
    ]
    sections = [ReportSection(title, build_section(sessions)) for title, build_section in _SECTION_BUILDERS]
    template = _template_environment.get_template("page.html")
    return template.render(
        title=_format_title(sessions),
        is_simulated=stored_sessions[0].info.simulated,  # simulated and real sessions are never selected together
        exclusion_notes=exclusion_notes,
        headlines=headlines,
        sections=sections,
        version=version("affectloop"),
    )


def _format_title(sessions: Sequence[SessionData]) -> str:
    """Return the name of a single session, or the size of a cohort."""
    if len(sessions) == 1:
        return sessions[0].name
    participant_keys = {session.stored_session.participant_key for session in sessions}
    return f"{len(sessions)} sessions of {format_count(len(participant_keys), 'participant')}"
