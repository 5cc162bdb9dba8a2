"""The calls to Windows that Python lacks. On other systems this module is empty."""

import sys

if sys.platform == "win32":
    import ctypes
    import msvcrt
    import os
    import time
    from collections.abc import Callable
    from ctypes import wintypes
    from functools import cache
    from typing import Any

    _GENERIC_WRITE = 0x40000000
    _SHARE_READ_AND_WRITE = 3
    _CREATE_NEW = 1
    _TOKEN_QUERY = 8
    _TOKEN_USER = 1
    _PROCESS_POWER_THROTTLING = 4
    _IGNORE_TIMER_RESOLUTION = 4
    _ES_CONTINUOUS = 0x80000000
    _ES_SYSTEM_REQUIRED = 1
    _PROCESS_SET_QUOTA_AND_TERMINATE = 0x101
    _JOB_EXTENDED_LIMITS = 9
    _KILL_ON_JOB_CLOSE = 0x2000
    _CTRL_C = 0
    _CTRL_BREAK = 1
    _THIS_PROCESS = wintypes.HANDLE(-1)

    # Copies of our own, so that the types set here do not change for other users of `ctypes.windll`.
    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
    _kernel32.CreateFileW.restype = ctypes.c_ssize_t
    _kernel32.CreateJobObjectW.restype = wintypes.HANDLE
    _kernel32.OpenProcess.restype = wintypes.HANDLE
    _console_handlers: list[Any] = []  # Windows holds only their addresses

    class _SecurityAttributes(ctypes.Structure):
        _fields_ = (("size", wintypes.DWORD), ("descriptor", wintypes.LPVOID), ("is_inherited", wintypes.BOOL))

    class _JobLimits(ctypes.Structure):
        _fields_ = (("times", ctypes.c_int64 * 2), ("flags", wintypes.DWORD), ("rest", ctypes.c_int64 * 15))

    def _require(has_succeeded: object) -> None:
        if not has_succeeded:
            raise ctypes.WinError(ctypes.get_last_error())

    def user_sid() -> str:
        token = wintypes.HANDLE()
        _require(_advapi32.OpenProcessToken(_THIS_PROCESS, _TOKEN_QUERY, ctypes.byref(token)))
        user = (wintypes.LPVOID * 32)()  # a pointer to the SID, and room for the SID itself
        size = wintypes.DWORD(ctypes.sizeof(user))
        try:
            _require(_advapi32.GetTokenInformation(token, _TOKEN_USER, user, size, ctypes.byref(size)))
        finally:
            _kernel32.CloseHandle(token)
        text = wintypes.LPWSTR()
        _require(_advapi32.ConvertSidToStringSidW(wintypes.LPVOID(user[0]), ctypes.byref(text)))
        sid = str(text.value)
        _kernel32.LocalFree(text)
        return sid

    @cache
    def _private_attributes() -> _SecurityAttributes:
        """Full access for this user and the system, and nothing inherited from the folder."""
        rules = f"D:P(A;;FA;;;{user_sid()})(A;;FA;;;SY)"
        descriptor = wintypes.LPVOID()
        convert = _advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW
        _require(convert(rules, 1, ctypes.byref(descriptor), None))
        return _SecurityAttributes(ctypes.sizeof(_SecurityAttributes), descriptor, False)

    def create_private_file(path: str) -> int:
        access = wintypes.DWORD(_GENERIC_WRITE)
        attributes = ctypes.byref(_private_attributes())
        handle = _kernel32.CreateFileW(path, access, _SHARE_READ_AND_WRITE, attributes, _CREATE_NEW, 0, None)
        if handle == -1:
            code = ctypes.get_last_error()
            raise OSError(None, ctypes.FormatError(code), path, code)
        return msvcrt.open_osfhandle(handle, os.O_WRONLY | os.O_NOINHERIT)

    def leave_working_set(address: int, size_bytes: int) -> None:
        """This is what unlocking does to pages that were never locked, although the call then reports an error."""
        _kernel32.VirtualUnlock(wintypes.LPVOID(address), ctypes.c_size_t(size_bytes))

    @cache
    def ask_for_fine_timers() -> None:
        """Ask for a tick of 1 ms, and that Windows 11 keeps it while the process's window is hidden."""
        ctypes.WinDLL("winmm").timeBeginPeriod(1)
        if hasattr(_kernel32, "SetProcessInformation"):
            state = (wintypes.ULONG * 3)(1, _IGNORE_TIMER_RESOLUTION, 0)  # a version, what to set, and what is on
            _kernel32.SetProcessInformation(_THIS_PROCESS, _PROCESS_POWER_THROTTLING, state, ctypes.sizeof(state))

    def require_system(is_required: bool) -> None:
        """Keep the machine from idle sleep for as long as the calling thread lives, or no longer."""
        _kernel32.SetThreadExecutionState(wintypes.DWORD(_ES_CONTINUOUS | _ES_SYSTEM_REQUIRED * is_required))

    def end_with_this_process(pid: int) -> None:
        """Put a process in a job that Windows kills when its only handle closes. We never close it."""
        job = wintypes.HANDLE(_kernel32.CreateJobObjectW(None, None))
        _require(job)
        limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE)
        size = ctypes.sizeof(limits)
        _require(_kernel32.SetInformationJobObject(job, _JOB_EXTENDED_LIMITS, ctypes.byref(limits), size))
        process = wintypes.HANDLE(_kernel32.OpenProcess(_PROCESS_SET_QUOTA_AND_TERMINATE, False, pid))
        _require(process)
        try:
            _require(_kernel32.AssignProcessToJobObject(job, process))
        finally:
            _kernel32.CloseHandle(process)

    def on_console_end(act: Callable[[], None], grace_s: float) -> None:
        """Act on Ctrl-Break, and when the console closes. Windows ends the process once the latter is handled."""

        def handle(event: int) -> bool:
            if event == _CTRL_C:
                return False
            act()
            if event != _CTRL_BREAK:
                time.sleep(grace_s)
            return True

        _console_handlers.append(ctypes.WINFUNCTYPE(wintypes.BOOL, wintypes.DWORD)(handle))
        _kernel32.SetConsoleCtrlHandler(_console_handlers[-1], True)
