"""The report's section on the settings and software versions that the sessions ran with."""

import json
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from affectloop.console.loaders.stored_sessions import StoredSession
from affectloop.console.report.blocks import ReportBlock, TableBlock, TextBlock
from affectloop.console.report.session_data import SessionData
from affectloop.core.config.settings import Settings

_BLINDED_KEYS = ("loop.policy", "loop.target", "loop.yoked_to", "loop.pooled")  # each could reveal the policy


def build_settings_section(sessions: Sequence[SessionData]) -> list[ReportBlock]:
    """Tabulate the sessions' settings, versions and notes, with a caution if their signal settings differ."""
    blocks: list[ReportBlock] = []
    distinct_signal_settings = {session.stored_session.info.settings.signal for session in sessions}
    if len(distinct_signal_settings) > 1:
        caution = "The sessions differ in their signal settings. Replay them with one --config before comparing them."
        blocks.append(TextBlock(caution, is_caution=True))
    blocks += _build_settings_tables(sessions)
    blocks.append(_build_versions_table(sessions))
    blocks.append(_build_notes_table(sessions))
    return blocks


def _build_settings_tables(sessions: Sequence[SessionData]) -> list[TableBlock]:
    """Return a table of the settings that differ from their defaults in any session, and a table of all settings."""
    defaults = _flatten_settings(Settings())
    settings_by_session = {session.name: _get_displayed_settings(session.stored_session) for session in sessions}
    all_rows = []
    changed_rows = []
    for key, default in defaults.items():
        row = _build_comparison_row(settings_by_session, key)
        all_rows.append(row)
        if any(settings[key] != default for settings in settings_by_session.values()):
            changed_rows.append(row)
    header = ["Setting", "Value"]
    return [
        TableBlock("Settings that are not the defaults.", header, changed_rows),
        TableBlock("All settings", header, all_rows, is_collapsed=True),
    ]


def _build_versions_table(sessions: Sequence[SessionData]) -> TableBlock:
    versions_by_session = {session.name: _collect_versions(session.stored_session) for session in sessions}
    component_names = dict.fromkeys(name for versions in versions_by_session.values() for name in versions)
    rows = [_build_comparison_row(versions_by_session, name) for name in component_names]
    return TableBlock("", ["Part", "Version"], rows)


def _build_notes_table(sessions: Sequence[SessionData]) -> TableBlock:
    """List each note in the sessions' session.json, with the sessions that have it."""
    sessions_by_note = defaultdict(list)
    for session in sessions:
        for note in session.stored_session.info.notes:
            sessions_by_note[note].append(session.name)
    rows = []
    for note, session_names in sessions_by_note.items():
        sessions_text = "all" if len(session_names) == len(sessions) else ", ".join(session_names)
        rows.append([note, sessions_text])
    return TableBlock("", ["Remark", "Sessions"], rows)


def _flatten_settings(settings: Settings) -> dict[str, str]:
    """Return each setting's value as JSON, by keys like "signal.min_sci"."""
    values_by_key = {}
    for section, values in msgspec.to_builtins(settings).items():
        for name, value in values.items():
            values_by_key[f"{section}.{name}"] = json.dumps(value, ensure_ascii=False)
    return values_by_key


def _get_displayed_settings(stored_session: StoredSession) -> dict[str, str]:
    """Return the flattened settings, with the values of `_BLINDED_KEYS` hidden if the session is blinded."""
    settings = _flatten_settings(stored_session.info.settings)
    if stored_session.is_blinded:
        settings |= dict.fromkeys(_BLINDED_KEYS, "blinded")
    return settings


def _collect_versions(stored_session: StoredSession) -> dict[str, str]:
    """Return the software versions, and what identifies the montage, the model, the library and the simulator."""
    info = stored_session.info
    versions = {**info.versions, "montage": info.montage.name}
    model = info.model
    if model:
        versions["starting model"] = f"{model.name}, from {model.prior_participants} participants, {model.sha256[:12]}"
    if info.loop:
        versions["library"] = info.loop.library_sha256[:12]
    if info.seed is not None:
        versions["simulator"] = f"seed {info.seed}, effect {info.effect}"
    return versions


def _build_comparison_row(values_by_session: dict[str, dict[str, str]], key: str) -> list[str]:
    """Return `key` and its value. If the sessions differ, each value has a line that names its sessions."""
    sessions_by_value = defaultdict(list)
    for session_name, values in values_by_session.items():
        value = values.get(key, "none")
        sessions_by_value[value].append(session_name)
    if len(sessions_by_value) == 1:
        [common_value] = sessions_by_value
        return [key, common_value]
    lines = [f"{value} ({', '.join(session_names)})" for value, session_names in sessions_by_value.items()]
    return [key, "\n".join(lines)]
