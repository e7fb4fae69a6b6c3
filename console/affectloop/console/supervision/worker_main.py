"""The entry point of a worker process: acquisition, the decoder or retrieval.

The first message on standard input is the job. The next message, or the end of the input, stops the process.
"""

import contextlib
import faulthandler
import os
import sys
import threading
from pathlib import Path

from affectloop.console.supervision.channel import (
    AcquisitionJob,
    BusBound,
    RetrievalJob,
    SessionPlanned,
    StopRequest,
    WorkerFailure,
    WorkerJob,
    WorkerMessage,
    receive_message,
    send_message,
)
from affectloop.core.bus.server import Bus, bind_bus_with_fallback
from affectloop.core.errors import AffectloopError
from affectloop.core.logging_setup import log_to_session
from affectloop.core.session.directory import SessionInfo

FAILURE_EXIT_STATUS = 2  # the exit status that follows a `WorkerFailure` message


class SupervisorPipes:
    """The pipes to and from the supervisor, moved off the standard descriptors.

    They are moved for two reasons. On Windows, loading SciPy's BLAS hangs while a thread reads standard input. And
    output that a library prints must not corrupt a message.

    Attributes
    ----------
    stop_event
        Is set when the process must stop, on request or because the supervisor has died.
    supervisor_lost_event
        Is set when the supervisor has died.
    """

    def __init__(self) -> None:
        self.stop_event = threading.Event()
        self.supervisor_lost_event = threading.Event()
        # Unbuffered, so that the interpreter can exit during a read.
        self._input = os.fdopen(os.dup(0), "rb", buffering=0)
        self._output = os.fdopen(os.dup(1), "wb")
        self._output_lock = threading.Lock()
        with Path(os.devnull).open("r+b") as null_device:
            os.dup2(null_device.fileno(), 0)
            os.dup2(null_device.fileno(), 1)

    def receive_job(self) -> WorkerJob | None:
        """Return the job, or None if the supervisor has died, and start a thread that waits for the stop request."""
        job: WorkerJob | None = receive_message(self._input, WorkerJob)
        threading.Thread(target=self._wait_for_stop, name="supervisor input", daemon=True).start()
        return job

    def send_message(self, message: WorkerMessage) -> None:
        """Send `message` from any thread. If the pipe is broken, set `supervisor_lost_event` instead of raising."""
        with self._output_lock:
            if self._output.closed:
                return
            try:
                send_message(self._output, message)
            except OSError:
                self.supervisor_lost_event.set()
                with contextlib.suppress(OSError):
                    self._output.close()

    def _wait_for_stop(self) -> None:
        if receive_message(self._input, StopRequest) is None:
            self.supervisor_lost_event.set()
        self.stop_event.set()


def _run_acquisition(job: AcquisitionJob, pipes: SupervisorPipes) -> None:
    """Bind the bus, report its address, and record a new or a resumed session."""
    settings = job.info.settings
    bind_bus = bind_bus_with_fallback if job.allow_any_address else Bus
    with contextlib.closing(bind_bus(settings.bus.address, settings.access.keys)) as bus:
        # Sent before the slow imports, so that the supervisor starts the other workers meanwhile.
        pipes.send_message(BusBound(bus.address))
        from affectloop.acquisition import SupervisorConnection, resume_acquisition, run_acquisition
        from affectloop.console.loaders.initial_model import prepare_initial_model

        def select_model(info: SessionInfo) -> bytes:
            model = job.model or prepare_initial_model(info)
            pipes.send_message(SessionPlanned(info, model))
            return model

        job.info.settings = settings.apply_overrides({"bus": {"address": bus.address}})
        connection = SupervisorConnection(
            pipes.stop_event, pipes.supervisor_lost_event, pipes.send_message, job.backup_files
        )
        directory = Path(job.directory)
        if job.is_resume:
            resume_acquisition(directory, job.info, job.source, bus, connection, job.timed_out_trials)
        else:
            run_acquisition(directory, job.info, select_model, job.source, bus, connection, job.timed_out_trials)


def _run_job(job: WorkerJob, pipes: SupervisorPipes) -> None:
    if isinstance(job, AcquisitionJob):
        _run_acquisition(job, pipes)
    elif isinstance(job, RetrievalJob):
        from affectloop.retrieval import run_recommendation_worker

        run_recommendation_worker(job.info, job.store_trials, pipes.stop_event)
    else:
        from affectloop.decoder import run_decoder_worker

        run_decoder_worker(job.info.settings, job.model, pipes.stop_event)


def main() -> None:
    """Receive a job and run it. On an `AffectloopError`, send its message and exit with `FAILURE_EXIT_STATUS`."""
    if sys.stderr:
        faulthandler.enable()
    pipes = SupervisorPipes()
    job = pipes.receive_job()
    if job is None:
        return
    directory = Path(job.directory)
    process_name = str(job.__struct_config__.tag)
    try:
        with log_to_session(directory, job.info.id, process_name, job.info.is_blinded):
            _run_job(job, pipes)
    except AffectloopError as error:
        pipes.send_message(WorkerFailure(str(error)))
        sys.exit(FAILURE_EXIT_STATUS)
    except Exception:
        if job.info.is_blinded:  # a printed traceback could reveal the policy; the log has a redacted one
            sys.exit(1)
        raise


if __name__ == "__main__":
    main()
