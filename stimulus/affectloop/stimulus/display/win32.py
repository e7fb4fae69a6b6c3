"""The Windows API calls that the participant's window needs and pyglet does not make, or makes wrongly."""

import sys

if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    _DPI_AWARENESS_CONTEXT_PER_MONITOR_AWARE_V2 = -4

    class _MouseInput(ctypes.Structure):
        _fields_ = (
            ("dx", wintypes.LONG),
            ("dy", wintypes.LONG),
            ("mouseData", wintypes.DWORD),
            ("dwFlags", wintypes.DWORD),
            ("time", wintypes.DWORD),
            ("dwExtraInfo", ctypes.c_size_t),
        )

    class _Input(ctypes.Structure):
        """INPUT, with the largest member of its union. The type 0 is INPUT_MOUSE."""

        _fields_ = (("type", wintypes.DWORD), ("mi", _MouseInput))

    def enable_dpi_awareness() -> None:
        """Make this process's coordinates physical pixels on every monitor. Call it before any window exists."""
        context = wintypes.HANDLE(_DPI_AWARENESS_CONTEXT_PER_MONITOR_AWARE_V2)
        ctypes.WinDLL("user32").SetProcessDpiAwarenessContext(context)

    def unlock_foreground() -> None:
        """Send an empty input event: SetForegroundWindow is allowed to the process that had the last one."""
        ctypes.WinDLL("user32").SendInput(1, ctypes.byref(_Input()), ctypes.sizeof(_Input))

    def patch_font_rendering() -> None:
        """Let pyglet pass its buffer of signed bytes to GDI+: `wintypes.BYTE` is unsigned since Python 3.12."""
        from pyglet.image.codecs.gdiplus import gdiplus

        integer_types = [ctypes.c_int] * 4  # width, height, stride and pixel format
        gdiplus.GdipCreateBitmapFromScan0.argtypes = [*integer_types, ctypes.c_void_p, ctypes.c_void_p]
