"""The client against a newer server: a real bus whose journal has JSON that this release's event classes reject."""

import asyncio
import contextlib
import json

import msgspec
import pytest
import zmq

from affectloop.core import subscribe
from affectloop.core.bus.journal import Journal
from affectloop.core.bus.server import Bus
from affectloop.core.errors import BusError
from affectloop.core.events import DURABLE_TOPICS, EVENT_CLASSES, LIVE_TOPICS, Hold, Session, decode_event, json_schema

TIMEOUT_S = 30
UNKNOWN_VALUE = "added_later"
DEFINITIONS = json_schema()["$defs"]
SCALARS_BY_TYPE = {"string": "text", "integer": 1, "number": 0.5, "boolean": True}
VALENCE = {"topic": "valence", "trial": 1, "onset_s": 0.0, "model": "paper"}


class NewerJournal(Journal):
    """A journal that serves the dictionaries `events` instead of its first events, regardless of topic."""

    def __init__(self, events):
        super().__init__(lambda line: None)
        self._replacements = events

    def read_payloads(self, after_seq, until_seq, topics):
        payloads = super().read_payloads(after_seq, until_seq, DURABLE_TOPICS)
        for index, event in enumerate(self._replacements[after_seq:until_seq]):
            payloads[index] = json.dumps({**event, "session": "s", "seq": after_seq + index + 1}).encode()
        return payloads


@contextlib.contextmanager
def serve_session(address, events):
    """Serve a session that consists of `events` and its end."""
    with contextlib.closing(Bus(address)) as bus:
        bus.open(NewerJournal(events), "s", False, lambda epoch, outcome: None)
        for _ in events:
            bus.publish_event(Hold(reason=None))
        bus.publish_event(Session(state="ended"))
        yield


def build_example(schema):
    """Return a value with every field of `schema`, and `UNKNOWN_VALUE` in each enumeration but the topic."""
    if "$ref" in schema:
        return build_example(DEFINITIONS[schema["$ref"].rpartition("/")[2]])
    if "anyOf" in schema:
        return build_example(next(option for option in schema["anyOf"] if option.get("type") != "null"))
    if "enum" in schema:
        return UNKNOWN_VALUE
    if "properties" in schema:
        fields = schema["properties"].items()
        return {name: field["enum"][0] if name == "topic" else build_example(field) for name, field in fields}
    if schema["type"] == "object":
        return {"key": build_example(schema["additionalProperties"])}
    if schema["type"] == "array":
        return [build_example(item) for item in schema.get("prefixItems") or [schema["items"]]]
    return SCALARS_BY_TYPE[schema["type"]]


def test_every_enumeration_accepts_unknown_value(address):
    sent_events = [build_example(DEFINITIONS[event_class.__name__]) for event_class in EVENT_CLASSES.values()]
    with serve_session(address, sent_events):
        *received_events, _ = subscribe(address=address)
    expected = [{**event, "session": "s", "seq": seq} for seq, event in enumerate(sent_events, 1)]
    assert json.loads(msgspec.json.encode(received_events)) == expected
    assert [type(event) for event in received_events] == list(EVENT_CLASSES.values())
    events_by_topic = {event.topic: event for event in received_events}
    assert events_by_topic["session"].loop.slots[0].role == UNKNOWN_VALUE
    assert events_by_topic["unblinding"].recommendations[0].policy == UNKNOWN_VALUE
    assert events_by_topic["viewing"].size_px == (1, 1)


@pytest.mark.parametrize("is_async", [False, True])
def test_unknown_topics_fields_and_reasons_keep_other_events_in_order(address, is_async):
    sent_events = []
    for trial in range(0, 450, 3):  # more than one batch
        sent_events.append({**VALENCE, "trial": trial})
        sent_events.append({"topic": "pupil", "diameter_mm": 3.1})
        sent_events.append({**VALENCE, "trial": trial + 1, "status": "rejected", "reason": "motion", "motion_g": [2.0]})
        sent_events.append({**VALENCE, "trial": trial + 2, "p_dominant": 0.5})

    async def collect_events():
        return [event async for event in subscribe(address=address)]

    with serve_session(address, sent_events):
        *received_events, last_event = asyncio.run(collect_events()) if is_async else subscribe(address=address)
    assert [event.trial for event in received_events] == list(range(450))
    assert [event.reason for event in received_events] == [None, "motion", None] * 150
    assert last_event.state == "ended"


def test_unknown_live_topic_with_subscribed_prefix_is_skipped(address):
    with zmq.Context() as context, context.socket(zmq.XPUB) as publisher:
        publisher.linger = 0
        publisher.bind(address)
        with subscribe("glance", address=address) as events:
            assert publisher.poll(TIMEOUT_S * 1000), "The subscription did not arrive."
            for trial, topic in enumerate(["glance", "glance_summary", "glance"]):
                event = {"topic": topic, "trial": trial, "x": 0.5, "y": 0.5, "eye": "left"}
                publisher.send_multipart([topic.encode(), json.dumps(event).encode()])
            assert [events.receive(TIMEOUT_S).trial for _ in range(2)] == [0, 2]


@pytest.mark.parametrize(
    ("incompatible_event", "field_name"),
    [
        ({**VALENCE, "p_positive": "high"}, "p_positive"),
        ({**VALENCE, "reason": 7}, "reason"),
        ({"topic": "alarm", "code": UNKNOWN_VALUE}, "message"),
    ],
)
def test_incompatible_event_raises_at_its_position_and_loses_no_other(address, incompatible_event, field_name):
    sent_events = [VALENCE, {**incompatible_event, "version": 2}, {**VALENCE, "trial": 3}]
    with serve_session(address, sent_events), subscribe(address=address) as events:
        assert events.receive(TIMEOUT_S).trial == 1
        with pytest.raises(BusError, match=f"seq 2: .*`{field_name}`.*event version 2"):
            events.receive(TIMEOUT_S)
        assert [event.seq for event in events] == [3, 4]


def test_server_rejects_unknown_enumeration_value():
    with pytest.raises(msgspec.ValidationError, match=UNKNOWN_VALUE):
        decode_event(json.dumps({**VALENCE, "reason": UNKNOWN_VALUE}).encode())


def test_every_topic_has_event_class():
    assert set(EVENT_CLASSES) == {*DURABLE_TOPICS, *LIVE_TOPICS}
