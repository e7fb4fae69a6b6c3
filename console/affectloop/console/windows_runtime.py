"""A start-up check for Microsoft's C++ runtime.

Some wheels link against it, but neither they nor Python's installer include it.
"""

import ctypes
import sys

from affectloop.core.errors import AffectloopError

# pylsl, numba and POT import the first, and ONNX Runtime both.
RUNTIME_LIBRARIES = ("MSVCP140.dll", "MSVCP140_1.dll")


def check_windows_runtime() -> None:
    """Raise an `AffectloopError` on Windows if one of `RUNTIME_LIBRARIES` cannot be loaded.

    The loader's own error names only the extension that imports the library.
    """
    if sys.platform == "win32":
        for library_name in RUNTIME_LIBRARIES:
            try:
                ctypes.WinDLL(library_name)
            except OSError as error:
                raise AffectloopError(
                    f"Windows cannot load {library_name}, which LSL and ONNX Runtime need. Install the Microsoft "
                    "Visual C++ Redistributable for x64, with `winget install Microsoft.VCRedist.2015+.x64` or from "
                    "https://aka.ms/vc14/vc_redist.x64.exe"
                ) from error
