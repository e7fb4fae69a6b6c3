"""The output side of a running session: it sends the engine's events to the bus, the tables and the LSL outlets."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from affectloop.acquisition.engine import Engine
from affectloop.acquisition.journal_matcher import JournalMatcher
from affectloop.acquisition.records import Record, Samples, StreamHeader
from affectloop.acquisition.stream_selection import INTERNAL_STREAM_NAME
from affectloop.core.bus.journal import Journal, parse_journal
from affectloop.core.bus.server import Bus
from affectloop.core.errors import AffectloopError
from affectloop.core.events import (
    Alarm,
    Epoch,
    Event,
    Loop,
    Order,
    Policy,
    Quality,
    Session,
    Signal,
    Trial,
    Unblinding,
    Valence,
    Viewing,
    build_rejected_outcome,
)
from affectloop.core.session.csv_writers import SessionCsvWriters
from affectloop.core.session.directory import INFO_FILE, JOURNAL_FILE, SessionInfo, encode_session_info
from affectloop.core.storage.progress import SessionProgress, write_progress
from affectloop.core.storage.saving import describe_status
from affectloop.core.storage.store import SessionStore, StoredFile

if TYPE_CHECKING:
    from affectloop.acquisition.lsl.outlets import ResultOutlets


_LOST_SEQ_MARGIN = 100  # covers the events that were sent after the progress file was last written
_PROGRESS_INTERVAL_S = 1.0

logger = logging.getLogger(__name__)


class SessionPublisher:
    """Pass a session's records to its `Engine`, and publish the resulting events.

    The constructor opens the journal, the CSV tables and the bus. Call the methods from one thread at a time.
    `report_storage` and `reject_unanswered_epochs` do not use the engine, so a second thread may call them meanwhile.

    Parameters
    ----------
    store
        The session's files. If its journal has events, call `process_stored_records` next.
    info
        The session's metadata. `close` completes it and writes it.
    bus
        A bus that has not been opened.
    publish_traces
        Whether to publish `Signal` events. They are also published if an LSL outlet is configured.
    event_listener
        Is called with each event after it was passed to the bus.
    timed_out_trials
        In a replay, the trials for which the original session's decoder timed out. They are rejected again.
    progress
        How far a resumed session had come, which is further than its files if data were lost.

    Attributes
    ----------
    engine
        The engine that processes the records.
    last_trial
        The highest trial number that has been used.
    """

    def __init__(
        self,
        store: SessionStore,
        info: SessionInfo,
        bus: Bus,
        publish_traces: bool,
        event_listener: Callable[[Event], None] = lambda event: None,
        timed_out_trials: Iterable[int] = (),
        progress: SessionProgress = SessionProgress(),  # noqa: B008 (frozen)
    ) -> None:
        should_emit_traces = publish_traces or bool(info.settings.lsl.outlets)
        self.engine = Engine(info.settings, info.montage, should_emit_traces)
        self.last_trial = progress.last_trial
        self._store = store
        self._reported_directory = store.status.directory
        self._info = info
        self._bus = bus
        self._event_listener = event_listener
        self._timed_out_trials = set(timed_out_trials)
        self._progress = progress
        self._tables = SessionCsvWriters(store, info.montage.channel_names, info.simulated)
        self._sci_sum = np.zeros(info.channels)
        self._sci_count = 0
        self._outlets: ResultOutlets | None = None
        self._internal_stream_ids: set[int] = set()
        self._order: Order | None = None
        self._error_alarm_sent = False
        journal_file = store.get_file(JOURNAL_FILE)
        earlier_events = _recover_journal_events(journal_file, Path(store.status.directory, JOURNAL_FILE))
        self._journal = Journal(journal_file.write, earlier_events)
        self._lost_event_count = max(0, progress.seq - self._journal.last_seq)
        if self._lost_event_count:  # subscribers have received the lost numbers, so they must not be reused
            self._journal.last_seq = progress.seq + _LOST_SEQ_MARGIN
        self._earlier_trials = [event for event in earlier_events if isinstance(event, Trial)]
        self._incomplete_trials = {
            event.trial for event in earlier_events if isinstance(event, Epoch) and event.reason == "incomplete"
        }
        self._journal_matcher = JournalMatcher(earlier_events)
        if not info.is_live:
            bus.reject_uploads()
        bus.open(self._journal, info.id, info.simulated, self._handle_outcome, earlier_events)
        if not earlier_events:
            self.publish_events([_build_started_event(info)])

    def process_stored_records(self, records: Iterable[Record]) -> list[Trial]:
        """Process a resumed session's `records` again, and publish the events that its journal lacks.

        Returns
        -------
        list of Trial
            The trials that are in the journal but not in the recording.
        """
        emits_traces = self.engine.should_emit_traces
        self.engine.should_emit_traces = False
        for record in records:
            with self.report_processing_errors():
                self.process_record(record, is_catching_up=True)
        self.engine.should_emit_traces = emits_traces
        self._journal_matcher = JournalMatcher([])  # releases the journal's keys
        self._tables.drop_unmatched_content()
        last_stored_trial = max((trial.trial for trial in self._earlier_trials), default=0)
        self.last_trial = max(self.last_trial, last_stored_trial)
        self.publish_events([Session(state="resumed", last_trial=self.last_trial)])
        self._report_data_loss(last_stored_trial)
        last_recorded_trial = self.engine.trial_tracker.last_trial_number
        return [trial for trial in self._earlier_trials if trial.trial > last_recorded_trial]

    def has_interrupted_close(self) -> bool:
        """Return whether the previous process crashed during `close`. Call this after `process_stored_records`.

        The evidence is a trial that the journal has as "incomplete", but that is still open according to the recording.
        """
        return bool(self._incomplete_trials & self.engine.trial_tracker.open_trial_numbers)

    def report_storage(self) -> None:
        """Publish an alarm for each change of the storage status, and record the progress while storage fails."""
        while self._store.status_changes:
            status = self._store.status_changes.popleft()
            message = describe_status(status, self._reported_directory)
            self._bus.publish_event(Alarm(code="recording", message=message))
            self._reported_directory = status.directory
        self._record_progress()

    def _record_progress(self) -> None:
        """Update the progress file during a storage failure, so that a resume can tell how much was lost."""
        status = self._store.status
        previous_progress = self._progress
        if not (status.error or previous_progress.complete_directory):
            return
        progress = SessionProgress(
            self._journal.last_seq, self.last_trial, self._bus.signal_time_s or 0.0, status.rescue_directory
        )
        has_new_events = progress.seq != previous_progress.seq
        has_new_signal = progress.time_s > previous_progress.time_s + _PROGRESS_INTERVAL_S
        has_moved = progress.complete_directory != previous_progress.complete_directory
        if has_new_events or has_new_signal or has_moved:
            self._progress = progress
            write_progress(Path(status.directory), progress)

    def _report_data_loss(self, last_stored_trial: int) -> None:
        """Add a note and publish an alarm if the session had progressed beyond its stored files."""
        recorded_s = self.engine.now_s or 0.0
        lost_s = max(0.0, self._progress.time_s - recorded_s)
        if not self._lost_event_count and lost_s < _PROGRESS_INTERVAL_S:
            return
        lost_trials_text = ""
        if self._progress.last_trial > last_stored_trial:
            lost_trials_text = f", among them those of trials {last_stored_trial + 1} to {self._progress.last_trial}"
        message = (
            "The session's processes died while its directory could not be written. Lost are about "
            f"{lost_s:,.0f} s of signal after {recorded_s:,.1f} s, and {self._lost_event_count} "
            f"events{lost_trials_text}."
        )
        self._info.notes.append(message)
        self._bus.publish_event(Alarm(code="recording", message=message))

    @contextlib.contextmanager
    def report_processing_errors(self) -> Iterator[None]:
        """Log and suppress an unexpected exception in a `with` block, so that recording continues.

        The session's first such exception also publishes an alarm. An `AffectloopError` propagates.
        """
        try:
            yield
        except AffectloopError:
            raise
        except Exception as error:
            logger.exception("Processing failed.")
            if not self._error_alarm_sent:
                self._error_alarm_sent = True
                remedy = "Recording continues. Keep the session's directory, and report this with its acquisition.log."
                self._bus.publish_event(Alarm(code="process", message=f"Processing failed ({error!r}). {remedy}"))

    def process_record(self, record: Record, arrival_time: float | None = None, is_catching_up: bool = False) -> None:
        """Pass `record` to the engine, publish the resulting events, and update the bus's progress.

        `arrival_time` and `is_catching_up` are passed to `publish_events`.
        """
        try:
            self.publish_events(self.engine.process_record(record), arrival_time, is_catching_up)
        finally:
            if isinstance(record, Samples):
                # A lockstep player compares the count with the samples that it sent, which excludes internal markers.
                new_sample_count = 0 if record.stream_id in self._internal_stream_ids else len(record.timestamps)
                self._bus.update_progress(new_sample_count, self.engine.now_s)
        if isinstance(record, StreamHeader):
            self._register_stream(record)

    def _register_stream(self, stream: StreamHeader) -> None:
        """Remember an internal marker stream, and open the LSL outlets for the first signal stream."""
        if stream.name == INTERNAL_STREAM_NAME:
            self._internal_stream_ids.add(stream.id)
        if stream.role == "signal" and self._info.settings.lsl.outlets and not self._outlets:
            from affectloop.acquisition.lsl.outlets import ResultOutlets  # loads pylsl only when it is needed

            self._outlets = ResultOutlets(self._info, stream, self.engine)

    def publish_events(
        self, events: Iterable[Event], arrival_time: float | None = None, is_catching_up: bool = False
    ) -> None:
        """Send events to the bus, the tables, the LSL outlets and the event listener.

        Parameters
        ----------
        events
            The events, in order.
        arrival_time
            The `time.perf_counter` at the arrival of the record that caused them. Latency is measured from it.
        is_catching_up
            Whether the events come from a resumed session's stored records. Quality events, and events that the journal
            already has, are then not sent to the bus.
        """
        for event in events:
            is_skipped = is_catching_up and (isinstance(event, Quality) or self._journal_matcher.consume_match(event))
            if not is_skipped:
                self._send_to_bus(event, arrival_time)
            self._update_outputs(event)
            self._event_listener(event)

    def _send_to_bus(self, event: Event, arrival_time: float | None) -> None:
        if isinstance(event, Epoch) and event.trial in self._timed_out_trials:
            with self._bus.lock_publishing():  # the rejection must precede the decoder's outcome
                self._bus.publish_event(event, arrival_time)
                self.reject_unanswered_epochs([event])
        else:
            self._bus.publish_event(event, arrival_time)

    def _update_outputs(self, event: Event) -> None:
        """Apply `event` to the tables, the session's metadata and the LSL outlets."""
        if isinstance(event, Quality):
            self._tables.add_quality(event)
            self._sci_sum += event.sci
            self._sci_count += 1
        elif isinstance(event, Viewing):
            self._tables.add_viewing(event)
        elif isinstance(event, Trial):
            self.last_trial = max(self.last_trial, event.trial)
        elif isinstance(event, Order):
            self._order = event
            for note in event.notes:
                if note not in self._info.notes:
                    self._info.notes.append(note)
        elif isinstance(event, Signal) and self._outlets:
            self._outlets.send_signal(event)

    def _handle_outcome(self, epoch: Epoch, outcome: Valence) -> None:
        """Store and forward a trial's outcome. The bus calls this on the publishing thread, with its lock held."""
        self._tables.add_trial(epoch, outcome)
        if self._outlets:
            self._outlets.send_outcome(outcome)

    def reject_unanswered_epochs(self, epochs: Iterable[Epoch]) -> None:
        """Publish a "no_decoder" rejection for each of `epochs` that has no outcome yet."""
        model_name = self._info.settings.decoder.model
        for epoch in epochs:
            outcome = build_rejected_outcome(epoch, model_name, "no_decoder", "The decoder did not answer in time.")
            published_outcome = self._bus.publish_event(outcome)
            if published_outcome:
                self._event_listener(published_outcome)

    def close(
        self, decoder_timeout_s: float = 0.0, grace_period_s: float = 0.0, interruption_cause: str | None = None
    ) -> None:
        """Give every open trial its outcome, write session.json, publish the session's end, and close the bus.

        Parameters
        ----------
        decoder_timeout_s
            How long to wait for the decoder's pending outcomes before those trials are rejected.
        grace_period_s
            How long the bus keeps serving after the end, so that a subscriber can reconnect.
        interruption_cause
            A sentence that explains an end which nobody requested. The session is then marked as interrupted.
        """
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._bus.close, grace_period_s)
            cleanup.callback(self._publish_session_end)
            if interruption_cause:
                self._publish_interruption(interruption_cause)
            self.publish_events(self.engine.finish_session(), time.perf_counter())
            self._bus.wait_for_outcomes(decoder_timeout_s)
            self.reject_unanswered_epochs(self._bus.list_pending_epochs())
            self.report_storage()
            self._info.state = "interrupted" if interruption_cause else "ended"
            self._update_final_info()
            # This precedes the "ended" event, so that a subscriber which reacts to it finds the directory complete.
            self._store.write(INFO_FILE, encode_session_info(self._info), offset=0)

    def _publish_interruption(self, cause: str) -> None:
        message = f"The session is interrupted. {cause}"
        if self._info.is_live:
            message += " `affectloop run --resume SESSION` continues it."
        self.publish_events([Alarm(code="process", message=message)])

    def _update_final_info(self) -> None:
        """Add the totals and the mean scalp coupling to the metadata, and unblind a session whose plan is complete."""
        info = self._info
        info.rate_hz = round(self.engine.rate_hz, 6)
        info.samples = self.engine.sample_count
        info.markers = self.engine.marker_count
        info.trials = self.engine.trial_tracker.trial_count
        if info.is_blinded and self._order and self.last_trial >= self._order.last_trial:
            info.unblinded = True
        if self._sci_count:
            mean_sci = (self._sci_sum / self._sci_count).round(3).tolist()
            info.sci = dict(zip(info.montage.channel_names, mean_sci, strict=True))

    def _publish_session_end(self) -> None:
        with self._bus.lock_publishing():
            if self._info.loop and self._info.unblinded:
                recommendations = self._bus.list_recommendations()
                unblinding = Unblinding(policy=_get_active_policy(self._info), recommendations=recommendations)
                self.publish_events([unblinding])
            self.publish_events([Session(state="ended")])
        self._outlets = None


def _recover_journal_events(journal_file: StoredFile, path: Path) -> list[Event]:
    """Return the stored journal's events. A last line that a crash truncated was never sent, and is removed."""
    content = journal_file.read()
    journal_file.truncate(content.rfind(b"\n") + 1)
    return parse_journal(path, content)


def _build_started_event(info: SessionInfo) -> Session:
    loop = None
    if info.loop:
        policy = None if info.settings.loop.blind else _get_active_policy(info)
        loop = Loop(policy, info.loop.slots)
    return Session(
        state="started",
        participant=info.participant,
        channels=info.montage.channel_names,
        short_channels=[channel.name for channel in info.montage.channels if channel.is_short],
        model=info.model,
        origin=info.origin,
        loop=loop,
    )


def _get_active_policy(info: SessionInfo) -> Policy:
    assert info.settings.loop.policy != "off"
    return info.settings.loop.policy
