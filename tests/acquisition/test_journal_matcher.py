"""A resumed session publishes exactly the events that its journal lacks."""

import contextlib

from msgspec.structs import replace

from affectloop.acquisition.journal_matcher import JournalMatcher
from affectloop.acquisition.session_publisher import SessionPublisher
from affectloop.core.bus.journal import read_journal
from affectloop.core.bus.server import Bus
from affectloop.core.config.settings import Settings
from affectloop.core.events import Alarm, Trial, encode_json
from affectloop.core.session.directory import JOURNAL_FILE, create_session_directory, create_session_info
from affectloop.core.session.files import open_session_store
from tests.support import synthetic_signals


@contextlib.contextmanager
def open_publisher(directory, info, address):
    """Yield a publisher, and close its files and its bus without ending the session, as a crash does."""
    with contextlib.ExitStack() as cleanup:
        store = cleanup.enter_context(contextlib.closing(open_session_store(directory, info.id)))
        cleanup.callback(store.save_files)
        bus = cleanup.enter_context(contextlib.closing(Bus(address)))
        yield SessionPublisher(store, info, bus, publish_traces=False)


def test_resume_skips_reworded_alarm_and_publishes_missing_alarm(tmp_path, address):
    directory = tmp_path / "session"
    journal_path = directory / JOURNAL_FILE
    info = create_session_info(Settings(), synthetic_signals.MONTAGE)
    create_session_directory(directory, info, b"")
    times = synthetic_signals.make_timestamps(duration_s=20)
    is_in_gap = (abs(times - 5) < 1) | (abs(times - 12) < 1)
    records = list(synthetic_signals.make_records(times[~is_in_gap], markers=[]))
    with open_publisher(directory, info, address) as publisher:
        for record in records:
            publisher.process_record(record)
    events = list(read_journal(journal_path))
    first_alarm, second_alarm = (event for event in events if isinstance(event, Alarm))
    stored_events = [*events[: first_alarm.seq - 1], replace(first_alarm, message="Other wording.")]
    journal_path.write_bytes(b"".join(encode_json(event) + b"\n" for event in stored_events))

    with open_publisher(directory, info, address) as publisher:
        publisher.process_stored_records(records)

    messages = [event.message for event in read_journal(journal_path) if isinstance(event, Alarm)]
    assert messages == ["Other wording.", second_alarm.message]


def test_watchdog_alarm_does_not_match_engine_alarm_of_other_cause_or_trial():
    trial = Trial(trial=1, onset_s=0.0, marker="", clock_offset_s=0.0, arrived_s=0.0)
    matcher = JournalMatcher([Alarm(code="marker", message="From the watchdog."), trial])
    assert not matcher.consume_match(Alarm(code="marker", cause="presenter_lost", message="From the engine."))
    assert not matcher.consume_match(trial)
    assert not matcher.consume_match(Alarm(code="marker", message="From the engine."))
