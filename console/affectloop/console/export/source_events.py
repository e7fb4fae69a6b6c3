"""Find the task and the events of the file that a session replayed, so that its export keeps them."""

import re
from pathlib import Path
from typing import NamedTuple

from affectloop.acquisition import Annotation, read_recording
from affectloop.console.loaders.replay_source import ReplaySource, compute_recording_digest
from affectloop.core.config.settings import TrialSettings
from affectloop.core.errors import AffectloopError
from affectloop.core.markers import MarkerParser
from affectloop.core.session.directory import ORIGIN_DIGEST_LENGTH, RECORDING_FILE, SessionInfo, read_session_info

IMAGE_TASK = "pictures"
UNKNOWN_TASK = "unknown"

_DIGEST_ORIGIN_PATTERN = re.compile(rf"[0-9a-f]{{{ORIGIN_DIGEST_LENGTH}}}")
_SETTINGS_WITHOUT_LABELS = TrialSettings(positive=(), negative=())


class SourceEvents(NamedTuple):
    """The BIDS task label and the events of a replayed file. `annotations` is None if it is missing or has changed."""

    task: str
    annotations: list[Annotation] | None


def find_source_events(info: SessionInfo, source: ReplaySource) -> SourceEvents | None:
    """Return the replayed file's events, or None if the signal comes from a session that affectloop recorded.

    Parameters
    ----------
    info
        The description of the session being exported.
    source
        That session, opened with `open_replay_source`.
    """
    if not source.recording.is_session_xdf:
        return _collect_events(source.path, source.recording.annotations)
    path = _find_replayed_file(info)  # a replay over LSL has its own XDF recording, which has no durations
    if path is None:
        return None
    try:
        if compute_recording_digest(path)[:ORIGIN_DIGEST_LENGTH] == info.origin:
            recording = read_recording(path, source.settings.source, source.settings.trials, strict=False)
            return None if recording.is_session_xdf else _collect_events(path, recording.annotations)
    except OSError, AffectloopError:
        pass
    is_possibly_session_xdf = path.suffix.lower() == Path(RECORDING_FILE).suffix
    return None if is_possibly_session_xdf else SourceEvents(_parse_task(path), None)


def is_event_name(text: str) -> bool:
    """Return whether a marker's text is a name, as opposed to one of affectloop's JSON markers."""
    return MarkerParser(_SETTINGS_WITHOUT_LABELS).parse_marker(text) is None


def _find_replayed_file(info: SessionInfo) -> Path | None:
    """Follow `replay_of` through any sessions to a file. There is none if `origin` is a session id, not a digest."""
    visited_paths = set()
    while info.replay_of and info.replay_of not in visited_paths:
        if not _DIGEST_ORIGIN_PATTERN.fullmatch(info.origin or ""):
            return None
        visited_paths.add(info.replay_of)
        path = Path(info.replay_of)
        if not path.is_dir():
            return path if path.suffix else None
        try:
            info = read_session_info(path)
        except AffectloopError:
            return None
    return None


def _collect_events(path: Path, annotations: list[Annotation]) -> SourceEvents:
    """Return the task in the name of `path`, and the `annotations` that are not JSON markers."""
    names = {annotation.name for annotation in annotations}
    event_names = set(filter(is_event_name, names))
    return SourceEvents(_parse_task(path), [event for event in annotations if event.name in event_names])


def _parse_task(path: Path) -> str:
    entity_match = re.search(r"(?:^|_)task-([A-Za-z0-9]+)[_.]", path.name)
    return entity_match[1] if entity_match else UNKNOWN_TASK
