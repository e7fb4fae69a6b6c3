"""Small real file systems that can be filled, write-protected and unplugged."""

import contextlib
import errno
import os
import shutil
import struct
import subprocess
import sys

from tests.support.cli_runner import wait_until

_SHUTDOWN_IOCTL = 0x8004587D
_SHUTDOWN_NO_LOG_FLUSH = 2


def get_skip_reason():
    """Return why no file system can be mounted here, or None if one can."""
    if sys.platform != "linux" or os.geteuid() != 0 or not shutil.which("mkfs.ext4"):
        return "Mounting a file system needs Linux, root and e2fsprogs."
    return None


class LoopbackDisk:
    """An ext4 file system on a loop device, mounted at `path`."""

    def __init__(self, path, size_mb=96):
        self.path = path
        self._image_path = path.with_suffix(".img")
        path.mkdir()
        with self._image_path.open("wb") as file:
            file.truncate(size_mb << 20)
        subprocess.run(["mkfs.ext4", "-q", "-m", "0", self._image_path], check=True)
        self._attach_and_mount()

    def fill_free_space(self):
        with (self.path / "filler").open("ab", buffering=0) as file:
            for size in (1 << 20, 1 << 14, 1 << 10):
                try:
                    while True:
                        os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, size)
                except OSError as error:
                    assert error.errno == errno.ENOSPC

    def release_space(self):
        (self.path / "filler").unlink(missing_ok=True)  # unplugging may have undone its creation

    def set_read_only(self, is_read_only):
        """Set or clear the immutable flag, which also applies to root and to files that are already open."""
        subprocess.run(["chattr", "-R", "-f", "+i" if is_read_only else "-i", self.path])

    def disconnect_device(self):
        """Fail all further input and output, and discard what has not been synced."""
        import fcntl

        descriptor = os.open(self.path, os.O_RDONLY)
        fcntl.ioctl(descriptor, _SHUTDOWN_IOCTL, struct.pack("I", _SHUTDOWN_NO_LOG_FLUSH))
        os.close(descriptor)

    def reconnect_device(self):
        """Mount the file system again. This waits until every process has closed its files on it."""
        wait_until(lambda: subprocess.run(["umount", self.path], capture_output=True).returncode == 0)
        # A mount namespace that was made meanwhile has a copy of the mount, which keeps the failed file system.
        wait_until(lambda: not subprocess.check_output(["losetup", "--associated", self._image_path]))
        self._attach_and_mount()

    def close(self):
        subprocess.run(["umount", "--lazy", self.path], check=True)
        self._image_path.unlink()

    def _attach_and_mount(self):
        subprocess.run(["mount", "-o", "loop", self._image_path, self.path], check=True)


class SessionDisks:
    """One disk for sessions, and one for both rescue locations of a process that is given `environment`."""

    def __init__(self, directory):
        with contextlib.ExitStack() as cleanup:
            self.sessions = cleanup.enter_context(contextlib.closing(LoopbackDisk(directory / "session-disk")))
            self.rescue = cleanup.enter_context(contextlib.closing(LoopbackDisk(directory / "rescue-disk")))
            self.close = cleanup.pop_all().close
        self.environment = os.environ | {"XDG_DATA_HOME": str(self.rescue.path), "TMPDIR": str(self.rescue.path)}

    def list_rescue_directories(self):
        return list(self.rescue.path.glob("**/affectloop-rescue-*"))
