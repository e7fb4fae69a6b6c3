"""The calls of Windows' API that tests need. Run with a process id, this presses Ctrl-C in that process's console."""

import contextlib
import ctypes
import functools
import os
import sys

_CTRL_C_EVENT = 0
_GENERIC_READ = 0x80000000
_FILE_SHARE_READ = 1
_OPEN_EXISTING = 3
_DACL_SECURITY_INFORMATION = 4
_SDDL_REVISION = 1
_BUFFER_LENGTH = 4096


@functools.cache
def _load_library(name):
    return ctypes.WinDLL(name, use_last_error=True)


def _call_function(library_name, function_name, *arguments):
    result = getattr(_load_library(library_name), function_name)(*arguments)
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def set_ctrl_c_ignored(is_ignored):
    """Set the attribute of this process that its children inherit."""
    _call_function("kernel32", "SetConsoleCtrlHandler", None, is_ignored)


def _attach_console(process_id):
    _load_library("kernel32").FreeConsole()
    _call_function("kernel32", "AttachConsole", process_id)


def press_ctrl_c(process_id):
    """Signal every process of the console of `process_id`. The calling process loses its own console."""
    _attach_console(process_id)
    set_ctrl_c_ignored(True)
    _call_function("kernel32", "GenerateConsoleCtrlEvent", _CTRL_C_EVENT, 0)


def list_console_processes(process_id):
    """Return the ids of the other processes in the console of `process_id`. The caller loses its own console."""
    _attach_console(process_id)
    process_ids = (ctypes.c_uint32 * _BUFFER_LENGTH)()
    count = _call_function("kernel32", "GetConsoleProcessList", process_ids, _BUFFER_LENGTH)
    return [attached_id for attached_id in process_ids[:count] if attached_id != os.getpid()]


@contextlib.contextmanager
def deny_writing(path):
    """Hold `path` open as Excel does: other processes can read it, and can neither write, rename nor delete it."""
    import _winapi

    handle = _winapi.CreateFile(str(path), _GENERIC_READ, _FILE_SHARE_READ, 0, _OPEN_EXISTING, 0, 0)
    try:
        yield
    finally:
        _winapi.CloseHandle(handle)


def read_access_list(path):
    """Return the discretionary access control list of `path`, in the security descriptor definition language."""
    descriptor = ctypes.create_string_buffer(_BUFFER_LENGTH)
    length = ctypes.byref(ctypes.c_uint32())
    _call_function(
        "advapi32", "GetFileSecurityW", str(path), _DACL_SECURITY_INFORMATION, descriptor, _BUFFER_LENGTH, length
    )
    text = ctypes.c_wchar_p()
    arguments = (descriptor, _SDDL_REVISION, _DACL_SECURITY_INFORMATION, ctypes.byref(text), None)
    _call_function("advapi32", "ConvertSecurityDescriptorToStringSecurityDescriptorW", *arguments)
    return text.value


if __name__ == "__main__":
    press_ctrl_c(int(sys.argv[1]))
