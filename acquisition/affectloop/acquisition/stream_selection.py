"""The rules that select a session's marker and gaze streams from those on LSL or in a file."""

from fnmatch import fnmatchcase

from affectloop.acquisition.records import StreamHeader, StreamRole
from affectloop.core.config.settings import SourceSettings
from affectloop.core.markers import GAZE_STREAM_TYPES, get_presenter_stream_name

PRIVATE_STREAM_PREFIX = "affectloop-private"  # the name prefix of a replay's or a demo's streams
INTERNAL_STREAM_NAME = "affectloop-watch"  # the stream of internal markers, which exists only in the recording


def classify_stream(stream: StreamHeader, settings: SourceSettings) -> StreamRole | None:
    """Return "gaze" or "markers" if `settings` select `stream` for that role, and None otherwise.

    An exact name selects a stream of any type, and the presenter's streams are always selected. A wildcard selects only
    streams whose type or format suits the role.
    """
    presenter_stream_name = get_presenter_stream_name(settings.stream)
    gaze_patterns = (*settings.gaze, f"{presenter_stream_name} gaze")
    has_gaze_type = stream.type.casefold() in GAZE_STREAM_TYPES
    if _is_selected(stream, gaze_patterns, has_gaze_type):
        return "gaze"
    marker_patterns = (*settings.markers, presenter_stream_name)
    has_marker_format = stream.format == "string" or len(stream.columns) == 1 or stream.type == "annotations"
    is_irregular = not stream.rate_hz
    has_marker_type = (is_irregular and has_marker_format) or "marker" in stream.type.lower()
    if _is_selected(stream, marker_patterns, has_marker_type):
        return "markers"
    return None


def is_presenter_copy(stream: StreamHeader, session_id: str) -> bool:
    """Return whether the session's presenter publishes `stream` for other programs. Its samples come over the bus."""
    return bool(session_id) and stream.owner == session_id


def has_other_owner(stream: StreamHeader, settings: SourceSettings) -> bool:
    """Return whether `stream` belongs to a presenter or to another signal's simulator, so that wildcards skip it.

    A stream that `settings` name exactly is exempt.
    """
    selected_names = [name.casefold() for name in (*settings.markers, *settings.gaze)]
    if stream.name.casefold() in selected_names:
        return False
    return stream.owner.casefold() not in ("", settings.stream.casefold())


def _is_selected(stream: StreamHeader, patterns: tuple[str, ...], has_expected_type: bool) -> bool:
    name = stream.name.casefold()
    patterns = tuple(pattern.casefold() for pattern in patterns)
    if name.startswith(PRIVATE_STREAM_PREFIX):  # a general wildcard must not select another session's replay
        patterns = tuple(pattern for pattern in patterns if pattern.startswith(PRIVATE_STREAM_PREFIX))
    if name in patterns:
        return True
    return has_expected_type and any(fnmatchcase(name, pattern) for pattern in patterns)
