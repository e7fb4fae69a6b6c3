import subprocess
import sys

import pytest

from affectloop.console.supervision.channel import DecoderJob, StopRequest, send_message
from affectloop.core.config.settings import Settings
from affectloop.core.session.directory import create_session_info
from tests.support import synthetic_signals

SCRIPT = """
import os, stat, sys
from affectloop.console.supervision.worker_main import SupervisorPipes

pipes = SupervisorPipes()
pipes.receive_job()
print("a library's own output")
print(stat.S_ISFIFO(os.fstat(0).st_mode), pipes.stop_event.is_set(), file=sys.stderr, flush=True)
print(pipes.stop_event.wait(30), pipes.supervisor_lost_event.is_set(), file=sys.stderr)
"""


@pytest.mark.parametrize("sends_stop_request", [True, False])
def test_worker_moves_its_pipes_and_distinguishes_stop_from_dead_supervisor(sends_stop_request):
    info = create_session_info(Settings(), synthetic_signals.MONTAGE)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", SCRIPT], **pipes) as worker:
        send_message(worker.stdin, DecoderJob("", info, b""))
        is_stdin_pipe, is_stopped_early = worker.stderr.readline().decode().split()
        assert is_stdin_pipe == "False"
        assert is_stopped_early == "False"
        if sends_stop_request:
            send_message(worker.stdin, StopRequest())
        stdout, stderr = worker.communicate(timeout=60)
    is_stopped, is_supervisor_lost = stderr.decode().split()
    assert is_stopped == "True"
    assert is_supervisor_lost == str(not sends_stop_request)
    assert stdout == b""


def test_worker_exits_silently_on_truncated_job():
    command = [sys.executable, "-m", "affectloop.console.supervision.worker_main", "decoder"]
    length_prefix = (100).to_bytes(8, "little")
    result = subprocess.run(command, input=length_prefix + b"part", capture_output=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")
