"""Writing records as a session's own XDF file."""

import contextlib

from affectloop.acquisition.formats.xdf.recorder import XdfRecorder


@contextlib.contextmanager
def open_recorder(path):
    with path.open("wb", buffering=0) as file, contextlib.closing(XdfRecorder(file.write)) as recorder:
        yield recorder
