"""The requests and replies on the bus's journal port.

Each is one JSON frame. An `EventBatchHeader` is followed by one frame per event.
"""

import msgspec

from affectloop.core.events import Alarm, Command, Glance, Recommendation, Valence

HEARTBEAT_INTERVAL_S = 0.25


class FollowRequest(msgspec.Struct, tag="Follow"):
    """A subscription to the durable events of `topics` whose `seq` is above `after`.

    If `session` names a session other than the current one, `after` counts as 0.
    """

    topics: list[str]
    session: str | None = None
    after: int = 0


class PublishRequest(msgspec.Struct, tag="Publish"):
    """A request to publish `event`. The bus drops a duplicate.

    An event is a duplicate if its trial already has one of that topic, or if it is a command with a known id. Alarms
    and glances are never duplicates. An event whose `session` is not the current one is dropped too.
    """

    event: Valence | Recommendation | Command | Alarm | Glance


class ProgressRequest(msgspec.Struct, tag="AskProgress"):
    """A request for the number of samples that acquisition has processed."""


class EventBatchHeader(msgspec.Struct):
    """The first frame of a batch of events. A batch without events is a heartbeat.

    Attributes
    ----------
    session
        The id of the current session.
    seq
        With this batch, the subscriber has all events of its topics up to this number.
    ended
        Whether the session has ended, and this batch reaches the end of its journal.
    """

    session: str
    seq: int
    ended: bool


class BusReceipt(msgspec.Struct):
    """The reply to a `PublishRequest` or a `ProgressRequest`. `samples` is `Bus.sample_count`."""

    samples: int


BusRequest = FollowRequest | PublishRequest | ProgressRequest
