"""Decide which of a recording's events start trials, and check that the requested labels occur in it."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from affectloop.acquisition import Recording, is_bad_signal_event
from affectloop.core.config.settings import Settings, TrialSettings, normalize_marker
from affectloop.core.errors import SettingsError
from affectloop.core.markers import BadSegment, InternalMarker, MarkerParser

_MAX_LISTED_TEXTS = 12


def apply_trial_labels(
    path: Path,
    recording: Recording,
    settings: Settings,
    positive: Sequence[str],
    negative: Sequence[str],
    is_session: bool,
) -> Settings:
    """Return `settings` with the marker texts that start trials in `recording`.

    Parameters
    ----------
    path
        The recording's file, for messages.
    recording
        Its marker streams are reduced to their label columns, and it receives notes.
    settings
        The settings before the labels are applied.
    positive, negative
        The event names given with --positive and --negative. They override the settings.
    is_session
        Whether the recording belongs to a session whose `[trials]` settings are unchanged. Those are not checked again.

    Raises
    ------
    SettingsError
        If a requested label never occurs, or if it is ambiguous which column of a marker stream holds the labels.
    """
    settings = settings.with_labels(positive, negative)
    if not recording.is_session_xdf:  # otherwise the engine selects the columns again, as it did live
        recording.select_marker_columns(settings)
    if is_session and not (positive or negative):
        return settings
    texts = _collect_event_texts(recording, settings.trials)
    if positive or negative:
        _check_requested_labels(path, texts, [*positive, *negative])
        return settings
    _check_configured_labels(path, texts, settings.trials, recording.notes)
    return _add_unlabelled_trials(texts, settings, recording.notes)


def _collect_event_texts(recording: Recording, trial_settings: TrialSettings) -> set[str]:
    """Return the marker texts, without acquisition's own and without those that mark bad signal."""
    parser = MarkerParser(trial_settings)
    label_keys = trial_settings.label_keys
    texts = {text for text in recording.collect_marker_texts() if not is_bad_signal_event(text, label_keys)}
    return {text for text in texts if not isinstance(parser.parse_marker(text), BadSegment | InternalMarker)}


def _format_texts(texts: Iterable[str | int]) -> str:
    quoted_texts = [f'"{text}"' for text in sorted(map(str, texts))]
    if len(quoted_texts) > _MAX_LISTED_TEXTS:
        quoted_texts[_MAX_LISTED_TEXTS:] = ["..."]
    return ", ".join(quoted_texts)


def _check_requested_labels(path: Path, texts: set[str], requested_labels: list[str]) -> None:
    """Raise SettingsError if one of `requested_labels` is not among the event `texts`."""
    marker_keys = set(map(normalize_marker, texts))
    for label in requested_labels:
        if normalize_marker(label) in marker_keys:
            continue
        if texts:
            raise SettingsError(
                f'{path} has no event "{label}". Choose --positive and --negative from {_format_texts(texts)}.'
            )
        raise SettingsError(
            f'{path} has no event "{label}", nor any other. Export it with its events, or leave out --positive and '
            "--negative."
        )


def _check_configured_labels(path: Path, texts: set[str], trial_settings: TrialSettings, notes: list[str]) -> None:
    """Raise SettingsError if none of the labels in a customised `trials.positive` or `trials.negative` occurs.

    If only some are missing, that is a note, since a lab's list may serve several paradigms.
    """
    json_parser = MarkerParser(TrialSettings(positive=(), negative=()))
    if any(map(json_parser.parse_marker, texts)):  # JSON markers carry their own labels
        return
    marker_keys = set(map(normalize_marker, texts))
    for setting_name in ("positive", "negative"):
        labels = getattr(trial_settings, setting_name)
        missing_labels = [label for label in labels if normalize_marker(label) not in marker_keys]
        if not missing_labels or labels == getattr(TrialSettings(), setting_name):
            continue
        if len(missing_labels) == len(labels):
            events_description = f"its events are {_format_texts(texts)}" if texts else "it has no events"
            raise SettingsError(
                f"{path} has no event of trials.{setting_name} ({_format_texts(labels)}); {events_description}. "
                "Correct that setting in lab.toml, or override it with --positive and --negative."
            )
        notes.append(f"Of the labels in trials.{setting_name}, {_format_texts(missing_labels)} never occurred.")


def _add_unlabelled_trials(texts: set[str], settings: Settings, notes: list[str]) -> Settings:
    """If no event starts a trial, return settings in which each starts an unlabelled one, so that it gets features."""
    if not texts or any(map(MarkerParser(settings.trials).parse_marker, texts)):
        return settings
    notes.append(
        f"None of the events {_format_texts(texts)} has a label, so each is an unlabelled trial. "
        "To decode them, name the two kinds with --positive and --negative."
    )
    return settings.apply_overrides({"trials": {"unlabelled": sorted(texts)}})
