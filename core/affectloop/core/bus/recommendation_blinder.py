"""Redaction of recommendations in a blinded session."""

from msgspec.structs import replace

from affectloop.core.events import Event, Recommendation, Session


class RecommendationBlinder:
    """Redact the fields that reveal a blinded session's policy, and keep the originals. Not thread-safe.

    A session is blinded once a `Session` event has announced a loop without a policy.
    """

    def __init__(self) -> None:
        self._is_blinded = False
        self._originals_by_trial: dict[int, Recommendation] = {}

    def redact_event(self, event: Event) -> Event:
        """Return a redacted copy of a blinded session's recommendation, and any other `event` itself."""
        if self._is_blinded and isinstance(event, Recommendation):
            return replace(event, policy=None, reason=None, valence=None, valence_sd=None)
        return event

    def register_event(self, event: Event) -> None:
        """Record that `event` has been published. Pass the original, not the result of `redact_event`."""
        if isinstance(event, Recommendation):
            self._originals_by_trial[event.trial] = event
        elif isinstance(event, Session) and event.loop and not event.loop.policy:
            self._is_blinded = True

    def restore_original(self, duplicate: Recommendation) -> None:
        """Replace a recommendation that is known only in redacted form with its `duplicate`.

        A resumed session reads its recommendations from the journal, which holds the redacted ones.
        """
        if not self._originals_by_trial[duplicate.trial].policy:
            self._originals_by_trial[duplicate.trial] = duplicate

    def list_originals(self) -> list[Recommendation]:
        """Return the recommendations without redaction, in the order of their publication."""
        return list(self._originals_by_trial.values())
