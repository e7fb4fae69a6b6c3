"""The tags that are sent or stored must not change when a class is renamed."""

from typing import get_args

from affectloop.core.bus.presenter_protocol import Upload
from affectloop.core.bus.protocol import BusRequest
from affectloop.core.events import EVENT_CLASSES
from affectloop.core.markers import Marker


def get_tags(struct_classes, tag_field):
    configs = [struct_class.__struct_config__ for struct_class in struct_classes]
    assert {config.tag_field for config in configs} == {tag_field}
    return {config.tag for config in configs}


def test_event_topics_keep_their_published_names():
    assert get_tags(EVENT_CLASSES.values(), "topic") == {
        "session",
        "trial",
        "epoch",
        "valence",
        "recommendation",
        "alarm",
        "order",
        "viewing",
        "hold",
        "command",
        "unblinding",
        "signal",
        "quality",
        "glance",
        "heartbeat",
    }


def test_request_types_keep_their_published_names():
    assert get_tags(get_args(BusRequest | Upload), "type") == {"Follow", "Publish", "AskProgress", "Upload"}


def test_marker_events_keep_their_stored_names():
    assert get_tags(get_args(Marker), "event") == {
        "onset",
        "offset",
        "report",
        "deadline",
        "gone",
        "resumed",
        "jumped",
        "mistimed",
        "mismatch",
        "bad_segment",
    }
