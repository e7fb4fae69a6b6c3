import contextlib
import signal
import threading

import pytest

from affectloop.console.supervision.channel import AcquisitionJob
from affectloop.console.supervision.worker_process import WorkerProcess
from affectloop.core.config.settings import load_settings
from affectloop.core.session.directory import create_session_info
from tests.support import synthetic_signals
from tests.support.cli_runner import run_periodically


@pytest.mark.linux  # on Windows no signal interrupts a write
@pytest.mark.timeout(60)
def test_job_arrives_complete_when_signals_interrupt_its_write(tmp_path, config, address):
    settings = load_settings(config)
    info = create_session_info(settings, synthetic_signals.MONTAGE)
    large_model = bytes(10**6)  # exceeds the pipe's buffer, so the write blocks
    job = AcquisitionJob(str(tmp_path / "out"), info, large_model, settings.source)
    previous_handler = signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        with run_periodically(lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1), 0.005):
            worker = WorkerProcess(job)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    with contextlib.closing(worker):
        assert worker.wait_for_bus_address() == address
