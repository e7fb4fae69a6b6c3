"""`affectloop run`: start or resume a live session, with each part in its own process."""

import secrets
import threading
from pathlib import Path

from affectloop.console.observer import SessionObserver
from affectloop.console.supervision.channel import AcquisitionJob
from affectloop.console.supervision.supervisor import start_session_processes
from affectloop.core.config.settings import Settings
from affectloop.core.errors import SessionError
from affectloop.core.session.directory import (
    MODEL_FILE,
    OLDEST_RESUMABLE_VERSION,
    check_directory_unused,
    check_resumable,
    create_session_info,
    lock_session_directory,
    read_session_info,
)
from affectloop.decoder import ModelFile, check_model_name


def run_live_session(
    settings: Settings,
    participant: str,
    output_directory: Path | None = None,
    observer: SessionObserver | None = None,
    stop_event: threading.Event | None = None,
) -> Path:
    """Record and decode the device's LSL stream until `stop_event` is set.

    Parameters
    ----------
    settings
        The session's settings.
    participant
        The participant's pseudonym.
    output_directory
        The session directory. The default is a new one in `settings.session.folder`.
    observer
        Receives the session's events.
    stop_event
        Ends the session when it is set.

    Returns
    -------
    Path
        The session directory.

    Raises
    ------
    AffectloopError
        If the session cannot start, acquisition fails, or the session directory is incomplete at the end.
    """
    from affectloop.acquisition import choose_montage  # takes 0.5 s, which `resume_live_session` avoids

    info = create_session_info(settings, choose_montage(settings.montage), participant)
    session_directory = output_directory or Path(settings.session.folder) / f"{participant}-{info.id}"
    check_directory_unused(session_directory)
    if settings.loop.policy != "off":
        from affectloop.console.workflows.closed_loop_plan import plan_live_loop  # loads the retrieval stack

        info.loop = plan_live_loop(settings, participant, seed=secrets.randbits(32))
    observer = observer or SessionObserver()
    job = AcquisitionJob(str(session_directory), info, model=None, source=settings.source)
    with start_session_processes(job, observer) as supervisor:
        supervisor.run(observer, stop_event or threading.Event())
    return session_directory


def resume_live_session(
    session_directory: Path, observer: SessionObserver | None = None, stop_event: threading.Event | None = None
) -> None:
    """Continue a live session that crashed or was ended, with its stored settings and initial model.

    Parameters
    ----------
    session_directory
        The directory of the session.
    observer
        Receives the session's events.
    stop_event
        Ends the session when it is set.

    Raises
    ------
    SessionError
        If the session is not a live one, has an older format, or is still running.
    """
    info = read_session_info(session_directory, allow_incomplete=True)
    observer = observer or SessionObserver()
    if not info.is_live:
        raise SessionError(
            f"{session_directory} is a replay or a demo, and only a live session can be resumed. Run it again."
        )
    if info.format_version < OLDEST_RESUMABLE_VERSION:
        raise SessionError(
            f"{session_directory} is from an earlier affectloop: its format version is {info.format_version}, and "
            f"resuming needs {OLDEST_RESUMABLE_VERSION} or later. Start a new session."
        )
    check_model_name(info.settings.decoder.model)
    check_resumable(session_directory, info.id)
    with lock_session_directory(session_directory):
        model = ModelFile.read(session_directory / MODEL_FILE).to_bytes()
    job = AcquisitionJob(str(session_directory), info, model, info.settings.source, is_resume=True)
    with start_session_processes(job, observer) as supervisor:
        supervisor.run(observer, stop_event or threading.Event())
