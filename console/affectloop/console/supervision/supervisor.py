"""Start a session's worker processes, and restart any that dies or hangs.

The supervisor runs in the command's own process, and passes the session's events from the bus to the displays.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from affectloop.console.observer import SessionObserver, WorkerHealth
from affectloop.console.supervision.channel import AcquisitionJob, DecoderJob, RetrievalJob
from affectloop.console.supervision.session_backup import SessionBackup
from affectloop.console.supervision.session_saving import report_storage, save_session
from affectloop.console.supervision.worker_process import WorkerProcess
from affectloop.core import subscribe
from affectloop.core.bus.address import parse_endpoints
from affectloop.core.bus.protocol import PublishRequest
from affectloop.core.bus.request_client import BusRequestClient
from affectloop.core.config.settings import BusSettings, SourceSettings
from affectloop.core.events import DURABLE_TOPICS, Alarm, Epoch, Event, Order, Recommendation, Valence
from affectloop.core.logging_setup import log_to_session
from affectloop.core.session.directory import SessionInfo
from affectloop.core.session.files import open_session_store
from affectloop.core.storage.locations import read_session_id

_POLL_INTERVAL_S = 0.1
_MAX_POLL_GAP_S = 1.0  # a longer gap between two polls means that the supervisor itself was stalled
# The minimum time between two starts of a worker: after a crash, and after an error that it has reported.
_RESTART_INTERVAL_S = 1.0
_FAILURE_RESTART_INTERVAL_S = 10.0
# These timeouts are long because a stalled process loses no data, whereas a killed one does.
_HEARTBEAT_TIMEOUT_S = 30.0
_OUTCOME_TIMEOUT_S = 30.0
_RECOMMENDATION_TIMEOUT_S = 15.0
# A younger worker may still be starting, so it is not killed for a late result.
_DECODER_STARTUP_TIMEOUT_S = 15.0
_RETRIEVAL_STARTUP_TIMEOUT_S = 30.0
_FINAL_RECOMMENDATIONS_TIMEOUT_S = 30.0
_PLAN_TIMEOUT_S = 5.0


def record_bus_address(info: SessionInfo, address: str) -> None:
    """Store the bus's bound `address` in `info.settings`, and add a note if it is not the configured one."""
    requested_address = info.settings.bus.address
    info.settings = replace(info.settings, bus=BusSettings(address))
    if parse_endpoints(address) != parse_endpoints(requested_address):
        info.notes.append(f"Another session has {requested_address}, so this one took a free address.")


@contextlib.contextmanager
def start_session_processes(job: AcquisitionJob, observer: SessionObserver) -> Iterator[Supervisor]:
    """Start a session's worker processes. On exit, stop them and save the session.

    Acquisition binds the bus before the other workers start, so that they cannot connect to another session's bus.

    Parameters
    ----------
    job
        The job of the acquisition process, which describes the session.
    observer
        Is notified when the session starts and when it has been saved.

    Yields
    ------
    Supervisor
        The supervisor of the processes. Call its `run` method.

    Raises
    ------
    AffectloopError
        If acquisition fails, or the session directory is incomplete at the end.
    """
    info = job.info
    with (
        log_to_session(Path(job.directory), info.id, "supervisor", info.is_blinded),
        contextlib.closing(SessionBackup(job.directory)) as backup,
    ):
        acquisition = WorkerProcess(job, backup.handle_message)
        try:
            bus_address = acquisition.wait_for_bus_address()
            record_bus_address(info, bus_address)
            with contextlib.closing(Supervisor(job, acquisition, backup)) as supervisor:
                observer.on_session_starting(Path(job.directory), info)
                yield supervisor
        finally:
            acquisition.close()
            if acquisition.exit_status == 0 and backup.storage_status.complete_directory:
                report_storage(backup.storage_status, backup.file_names, observer)
            elif backup.has_session:
                store = open_session_store(backup.directory, info.id, backup.read_files())
                save_session(store, info, observer)
        if acquisition.exit_status:
            raise acquisition.get_exit_error()


class Supervisor:
    """Start the decoder and retrieval processes, and restart any worker that dies or hangs.

    Parameters
    ----------
    job
        The job of the acquisition process.
    acquisition
        The acquisition process, which has bound the bus.
    backup
        The collector of acquisition's messages.

    Attributes
    ----------
    get_restart_source
        Returns the streams that a restarted acquisition process reads. By default they are `job.source`.
    """

    def __init__(self, job: AcquisitionJob, acquisition: WorkerProcess, backup: SessionBackup) -> None:
        self.get_restart_source: Callable[[], SourceSettings] = lambda: job.source
        self._job = job
        self._acquisition = acquisition
        self._backup = backup
        self._request_client = BusRequestClient(job.info.settings.bus.address, job.info.settings.access.keys)
        self._workers: dict[str, WorkerProcess] = {}
        self._pending_alarms: list[str] = []
        self._recommended_trials: set[int] = set()
        # By trial: since when its outcome has been due from the decoder, and its recommendation from retrieval.
        self._outcome_request_times: dict[int, float] = {}
        self._recommendation_request_times: dict[int, float] = {}
        self._last_outcome_time = -math.inf
        self._last_heartbeat_time = math.inf
        self._is_ending = False
        if job.model:
            self._workers["decoder"] = WorkerProcess(DecoderJob(job.directory, job.info, job.model))
        if job.info.loop:
            retrieval_job = RetrievalJob(job.directory, job.info, store_trials=job.info.is_live)
            self._workers["retrieval"] = WorkerProcess(retrieval_job)

    def close(self) -> None:
        """Stop all worker processes, and wait until they have exited."""
        self._acquisition.close()  # first, so that the decoder can still classify the last trials
        for worker in self._workers.values():
            worker.close()
        self._request_client.close()

    def run(
        self,
        observer: SessionObserver,
        stop_event: threading.Event,
        is_source_finished: Callable[[], bool] = lambda: False,
    ) -> None:
        """Monitor the workers and forward the session's events, until the session has ended.

        Parameters
        ----------
        observer
            Receives the events and the workers' health, in the calling thread.
        stop_event
            Ends the session when it is set.
        is_source_finished
            Returns whether a playback is over. The session then ends once no recommendation is pending, or after a
            timeout.

        Raises
        ------
        AffectloopError
            If acquisition has failed and cannot be restarted.
        """
        info = self._job.info
        deadline = math.inf
        last_poll_time = time.monotonic()
        topics = (*DURABLE_TOPICS, "quality", "heartbeat")
        address = info.settings.bus.address
        with subscribe(*topics, address=address, keys=info.settings.access.keys, session=info.id) as events:
            while True:
                poll_gap_s = time.monotonic() - last_poll_time
                last_poll_time = time.monotonic()
                if poll_gap_s > _MAX_POLL_GAP_S:
                    self._extend_timeouts(poll_gap_s)
                self._apply_plan(timeout_s=0)
                is_session_running = self._check_acquisition()
                if is_session_running:
                    self._kill_overdue_decoder()
                    self._kill_overdue_retrieval()
                    self._restart_dead_workers()
                observer.on_health(self._get_health_by_worker())

                if is_source_finished():
                    deadline = min(deadline, time.monotonic() + _FINAL_RECOMMENDATIONS_TIMEOUT_S)
                # A replay at full speed can be over before retrieval has started.
                has_pending_requests = self._outcome_request_times or self._recommendation_request_times
                awaits_recommendations = info.loop and (not events.caught_up or has_pending_requests)
                is_complete = deadline < math.inf and not awaits_recommendations
                if stop_event.is_set() or is_complete or time.monotonic() > deadline:
                    self._is_ending = True
                    self._acquisition.request_stop()

                event = events.receive(_POLL_INTERVAL_S)
                if event:
                    # The plan was sent before the first event, but through a pipe, so it may arrive later.
                    self._apply_plan(timeout_s=_PLAN_TIMEOUT_S)
                    self._handle_event(event)
                    observer.on_event(event)
                elif events.finished or not is_session_running:
                    return

    def _extend_timeouts(self, stall_s: float) -> None:
        """Exclude a stall of the supervisor from the workers' timeouts, since it received no event meanwhile."""
        self._last_heartbeat_time += stall_s
        self._last_outcome_time += stall_s
        for request_times in (self._outcome_request_times, self._recommendation_request_times):
            for trial in request_times:
                request_times[trial] += stall_s

    def _get_health_by_worker(self) -> dict[str, WorkerHealth]:
        return {
            worker.name: WorkerHealth(is_running=worker.exit_status is None, restart_count=worker.restart_count)
            for worker in (self._acquisition, *self._workers.values())
        }

    def _apply_plan(self, timeout_s: float) -> None:
        """Adopt the montage and the model that acquisition has selected for a live session, and start the decoder."""
        if "decoder" in self._workers or not self._backup.planned_event.wait(timeout_s):
            return
        plan = self._backup.plan
        assert plan
        info = self._job.info  # modified in place, because the observers hold a reference to it
        info.montage = plan.info.montage
        info.channels = plan.info.channels
        info.model = plan.info.model
        info.notes.extend(note for note in plan.info.notes if note not in info.notes)
        self._workers["decoder"] = WorkerProcess(DecoderJob(self._job.directory, info, plan.model))

    def _check_acquisition(self) -> bool:
        """Kill acquisition if it hangs, restart it if it has died, and return whether the session is still running.

        A process that dies while the session is ending is also restarted, to complete the session directory.
        """
        worker = self._acquisition
        if worker.exit_status is None:
            heartbeat_deadline = max(self._last_heartbeat_time, worker.start_time) + _HEARTBEAT_TIMEOUT_S
            if time.monotonic() > heartbeat_deadline:
                worker.kill_process()
            return True
        if worker.exit_status == 0:
            return False
        exit_error = worker.get_exit_error()
        has_session = self._backup.has_session or read_session_id(self._backup.directory) == self._job.info.id
        is_crash_loop_at_end = self._is_ending and worker.uptime_s < 2 * _RESTART_INTERVAL_S
        if worker.has_reported_failure or is_crash_loop_at_end or not has_session:
            raise exit_error
        if worker.uptime_s > _RESTART_INTERVAL_S:
            self._pending_alarms.append(f"{exit_error} It was restarted, and the signal has a gap.")
            resume_job = replace(
                self._job,
                directory=str(self._backup.directory),
                source=self.get_restart_source(),
                is_resume=True,
                allow_any_address=False,
                backup_files=self._backup.read_files(),
            )
            worker.restart_process(resume_job)
        return True

    def _kill_overdue_decoder(self) -> None:
        """Kill the decoder process if an outcome is overdue.

        This covers lockstep playback. In a live session, acquisition rejects the trial and raises an alarm earlier.
        """
        if not self._outcome_request_times:
            return
        decoder = self._workers["decoder"]
        oldest_request_time = min(self._outcome_request_times.values())
        # A decoder that is working through a backlog is slow, not hung.
        waiting_since = max(oldest_request_time, self._last_outcome_time, decoder.start_time)
        if time.monotonic() > waiting_since + _OUTCOME_TIMEOUT_S:
            decoder.kill_process()

    def _kill_overdue_retrieval(self) -> None:
        """Kill the retrieval process if a recommendation is overdue, unless the process may still be starting."""
        oldest_request_time = min(self._recommendation_request_times.values(), default=math.inf)
        if time.monotonic() - oldest_request_time > _RECOMMENDATION_TIMEOUT_S:
            retrieval = self._workers["retrieval"]
            if retrieval.uptime_s > _RETRIEVAL_STARTUP_TIMEOUT_S:
                retrieval.kill_process()

    def _restart_dead_workers(self) -> None:
        """Restart the decoder or retrieval process if it has exited with an error, and queue an alarm."""
        for worker in self._workers.values():
            if not worker.exit_status:
                continue
            restart_interval_s = _FAILURE_RESTART_INTERVAL_S if worker.has_reported_failure else _RESTART_INTERVAL_S
            if worker.uptime_s > restart_interval_s:
                self._pending_alarms.append(f"{worker.get_exit_error()} It was restarted.")
                restart_job = replace(worker.job, directory=str(self._backup.directory))
                worker.restart_process(restart_job)

    def _handle_event(self, event: Event) -> None:
        """Track heartbeats and pending results, and kill a decoder for which acquisition has timed out."""
        if event.topic == "heartbeat":
            self._last_heartbeat_time = time.monotonic()
            self._publish_pending_alarm()  # a heartbeat shows that the bus can answer
        elif isinstance(event, Order):
            self._recommended_trials = {
                trial
                for trial, planned_trial in enumerate(event.slots, start=event.first_trial)
                if planned_trial.role == "chosen"
            }
        elif isinstance(event, Epoch):
            self._outcome_request_times[event.trial] = time.monotonic()
        elif isinstance(event, Valence):
            self._outcome_request_times.pop(event.trial, None)
            self._last_outcome_time = time.monotonic()
            next_trial = event.trial + 1  # retrieval cannot recommend its image before this outcome
            if self._job.info.loop and next_trial in self._recommended_trials:
                self._recommendation_request_times[next_trial] = time.monotonic()
        elif isinstance(event, Recommendation):
            self._recommendation_request_times.pop(event.trial, None)
        elif isinstance(event, Alarm) and event.code == "no_decoder":
            decoder = self._workers["decoder"]
            if decoder.uptime_s > _DECODER_STARTUP_TIMEOUT_S:
                decoder.kill_process()

    def _publish_pending_alarm(self) -> None:
        """Publish the oldest queued alarm. It stays queued if the bus does not reply."""
        if not self._pending_alarms:
            return
        alarm = Alarm(session=self._job.info.id, code="process", message=self._pending_alarms[0])
        receipt = self._request_client.send_request(PublishRequest(alarm))
        if receipt:
            del self._pending_alarms[0]
