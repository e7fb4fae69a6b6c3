"""Transfer of EDF files from an EyeLink's host PC."""

import contextlib
import secrets
from pathlib import Path
from typing import Any

from affectloop.core.errors import StimulusError

_PARTIAL_SUFFIX = ".part"


def reserve_edf_path(directory: Path) -> Path:
    """Return a path in `directory` for a new EDF file, and mark it as not transferred.

    The name is random because the host PC overwrites a file of the same name, and takes at most 8 characters.
    """
    path = directory / f"a{secrets.token_hex(3)}.EDF"
    with contextlib.suppress(OSError):  # a full disk must not prevent the recording on the host PC
        _get_partial_path(path).touch()
    return path


def release_edf_path(path: Path) -> None:
    """Undo `reserve_edf_path` for a file that the host PC did not create."""
    _get_partial_path(path).unlink(missing_ok=True)


def find_untransferred_files(directory: Path) -> list[Path]:
    """Return the paths that were reserved in `directory` and whose transfer has not succeeded."""
    paths = [path.with_suffix("") for path in sorted(directory.glob(f"*.EDF{_PARTIAL_SUFFIX}"))]
    return [path for path in paths if not path.exists()]


def transfer_edf(connection: Any, path: Path) -> None:
    """Copy the closed file named `path.name` from the host PC of `connection`, a `pylink.EyeLink`, to `path`.

    Raises
    ------
    StimulusError
        If the file did not arrive complete. `path` does not exist then.
    """
    partial_path = _get_partial_path(path)
    try:
        expected_size = connection.receiveDataFile(path.name, str(partial_path))
        size = partial_path.stat().st_size
        if size == 0 or expected_size not in (0, size):  # some versions of pylink return 0 for success
            raise RuntimeError(f"{size} bytes arrived, and pylink returned {expected_size}")
        partial_path.replace(path)
    except (RuntimeError, OSError) as error:
        raise StimulusError(
            f"The transfer of the EyeLink's data file failed ({error}). {describe_manual_transfer(path)}"
        ) from error


def describe_manual_transfer(path: Path) -> str:
    """Return the instruction for getting a file that is only on the host PC."""
    return f"Copy {path.name} from its host PC to {path.parent}; the session's next `present` also tries to."


def _get_partial_path(path: Path) -> Path:
    return path.with_name(path.name + _PARTIAL_SUFFIX)
