"""`affectloop unblind`: revealing a blinded session's policy before its plan is complete."""

from datetime import datetime
from pathlib import Path

from affectloop.core.errors import SessionError
from affectloop.core.session.directory import lock_session_directory, read_session_info, write_session_info


def unblind_session(directory: Path) -> str:
    """Unblind the session in `directory`, and return its policy.

    Its reports and replays name the policy from now on, and its notes record the time of the unblinding.

    Raises
    ------
    SessionError
        If the directory is not a session or is in use, or the session was not run with `loop.blind`.
    """
    read_session_info(directory)  # fails before a lock file is created in a directory that is not a session
    with lock_session_directory(directory):
        info = read_session_info(directory)
        if not info.settings.loop.blind:
            raise SessionError(f"{directory} was not run with loop.blind, so its report names its policy already.")
        if info.is_blinded:
            info.unblinded = True
            now = datetime.now().astimezone().isoformat(timespec="seconds")
            info.notes.append(f"The session was unblinded on request at {now}, before its plan was complete.")
            write_session_info(directory, info)
    return info.settings.loop.policy
