"""What differs by system, on whichever this is. None of it compiles a kernel."""

import asyncio
import mmap
import os
import socket
import struct
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest

from layerswarm.common.errors import LocalError
from layerswarm.common.home import replacing, resolve_home
from layerswarm.common.system import adapters, files, power
from layerswarm.common.system.loop import run_loop
from layerswarm.common.system.processes import python_process
from layerswarm.engine.buffers import allocate, release
from layerswarm.node.guest import awake
from layerswarm.node.p2p.addresses import rank_ips
from layerswarm.protocol.identity.secret import read_secret, write_new_secret
from support.swarms import call_command, error_of, now, virtual, wait_until
from support.systems import needs_unix, on_windows, wine_gap

SIZE_BYTES = 64 << 20

WATCHES_ITS_INPUT = """
import subprocess, sys, threading, time
from layerswarm.common.system.console import when_stdin_closes
closed = threading.Event()
when_stdin_closes(closed.set)
time.sleep(0.1)
import numpy
subprocess.run([sys.executable, "-c", ""], check=True)
print("loaded", closed.is_set(), flush=True)
closed.wait()
"""
ECHOES = """
import sys
from layerswarm.cli.console import prepare_streams
prepare_streams()
line = sys.stdin.read()
print(len(line), line, end="")
"""
HEARS_ITS_CONSOLE = """
import signal, sys, threading, time
from layerswarm.common.system import console, windows
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
console.take_closing_for_sigterm()
threading.Thread(target=windows._console_handlers[0], args=[int(sys.argv[1])], daemon=True).start()
for _ in range(600):
    time.sleep(0.1)
"""
FREEZES_ITS_CHILD = """
import subprocess, sys
from layerswarm.common.system.processes import OWN_GROUP, freeze_child, python_process
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
child = subprocess.Popen([sys.executable, "-S", "-c", "print(flush=True); input()"], **pipes, **OWN_GROUP)
child.stdout.readline()
freeze_child(child.pid)
print(python_process(child.pid).pid, flush=True)
input()
"""


def python(code, *arguments):
    return [sys.executable, "-P", "-c", code, *map(str, arguments)]


def test_libraries_load_and_children_start_while_standard_input_is_watched():
    with subprocess.Popen(python(WATCHES_ITS_INPUT), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        patience = threading.Timer(60, child.kill)
        patience.start()
        said = child.stdout.readline().split()
        patience.cancel()
    assert (said, child.returncode) == ([b"loaded", b"False"], 0)


def test_pipes_carry_utf_8():
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONUTF8", "PYTHONIOENCODING")}
    done = subprocess.run(python(ECHOES), input="é中🐝".encode(), capture_output=True, env=environment)
    assert done.stdout.decode() == "3 é中🐝"


@pytest.mark.parametrize("argument", ["*", "~", "$WORD %WORD%"])
def test_an_argument_reaches_a_command_as_the_shell_left_it(argument):
    assert f"'{argument}'" in error_of(call_command(argument, env={"WORD": "replaced"}))


@on_windows
@pytest.mark.parametrize("event", [1, 2], ids=["Ctrl-Break", "closing"])
def test_the_console_asks_a_process_to_stop_as_sigterm_does(event):
    assert subprocess.run(python(HEARS_ITS_CONSOLE, event), stdin=subprocess.DEVNULL).returncode == 7


def test_the_loops_clock_is_fine_and_no_timer_is_early():
    async def measure():
        readings = set()
        began = time.perf_counter()
        while time.perf_counter() < began + 0.005 or len(readings) < 2:
            readings.add(now())
        began = time.perf_counter()
        sleeping = asyncio.create_task(asyncio.sleep(0.01))
        while not sleeping.done():
            await asyncio.sleep(0)
        return min(np.diff(sorted(readings))), time.perf_counter() - began

    tick_s, slept_s = run_loop(measure())
    assert tick_s < 0.0005
    assert slept_s > 0.0099


@virtual
async def test_virtual_timers_keep_their_own_times():
    async def wake(after_s):
        await asyncio.sleep(after_s)
        return now()

    assert await asyncio.gather(wake(0.001), wake(0.002)) == pytest.approx([0.001, 0.002])


def test_a_server_outlives_callers_that_reset_their_connections_early():
    async def serve_and_call():
        def greet(_, writer):
            writer.write(b"hello")
            writer.close()

        async with await asyncio.start_server(greet, "127.0.0.1", 0) as server, asyncio.timeout(30):
            address = server.sockets[0].getsockname()
            for _ in range(5):
                with socket.create_connection(address) as caller:
                    at_once = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
                    caller.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, at_once)
            reader, writer = await asyncio.open_connection(*address)
            said = await reader.read()
            writer.close()
            return said

    assert run_loop(serve_and_call()) == b"hello"


@pytest.mark.parametrize(
    "virtual_names",
    [
        ["vEthernet (WSL)", "vEthernet (Default Switch)", "VMware Network Adapter VMnet8"],
        ["docker0", "virbr0", "br-5e2f"],
        ["bridge100", "bridge101", "vmenet0"],
    ],
)
def test_the_real_adapter_ranks_before_three_virtual_ones(virtual_names):
    others = [(name, f"172.2{number}.0.1") for number, name in enumerate(virtual_names)]
    assert rank_ips([*others, ("Ethernet", "192.168.1.5")])[0] == "192.168.1.5"


def test_a_hypervisors_adapter_is_known_by_its_hardware_address_whatever_its_name(monkeypatch):
    macs = {"Ethernet 2": "0A-00-27-00-00-05", "vEthernet (WSL)": "00-15-5D-01-02-03", "vEthernet (LAN)": "D8-5E-D3"}
    found = {name: [type("Link", (), {"address": mac})] for name, mac in macs.items()}
    with monkeypatch.context() as patch:
        patch.setattr(psutil, "net_if_addrs", lambda: found)
        patch.setattr(sys, "platform", "win32")
        made = adapters.made_by_hypervisors()
    assert rank_ips([("Ethernet 2", "192.168.56.1"), ("Wi-Fi", "192.168.8.7")], made)[0] == "192.168.8.7"
    assert rank_ips([("vEthernet (WSL)", "172.20.0.1"), ("vEthernet (LAN)", "192.168.8.7")], made)[0] == "192.168.8.7"


def resident_bytes():
    return psutil.Process().memory_info().rss


def test_freed_cache_goes_back_to_the_system():
    pages = allocate(SIZE_BYTES)
    pages[:] = 1
    held = resident_bytes()
    del pages
    assert resident_bytes() < held - SIZE_BYTES // 2


@wine_gap("has no working set, and leaves a mapped file's pages to Linux")
@pytest.mark.skipif(sys.platform == "darwin", reason="macOS takes such pages only when it needs them")
def test_released_weights_leave_memory_and_can_be_read_again(tmp_path):
    (tmp_path / "unit").write_bytes(b"\1" * SIZE_BYTES)
    with (tmp_path / "unit").open("rb") as file:
        content = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    assert content.all()
    held = resident_bytes()
    release(content[100:])
    assert resident_bytes() < held - SIZE_BYTES // 2
    assert content.all()


def who_may_read(path):
    """Return the SIDs that a file on Windows lets in."""
    import ctypes
    import re

    descriptor = ctypes.create_string_buffer(4096)
    text = ctypes.c_wchar_p()
    api = ctypes.windll.advapi32
    assert api.GetFileSecurityW(str(path), 4, descriptor, len(descriptor), ctypes.byref(ctypes.c_ulong()))
    assert api.ConvertSecurityDescriptorToStringSecurityDescriptorW(descriptor, 1, 4, ctypes.byref(text), None)
    return set(re.findall(r"\(A;[^)]*;([^;)]+)\)", text.value))


@on_windows
def test_only_the_user_and_the_system_can_read_a_secret_or_a_key(tmp_path):
    write_new_secret(tmp_path / "secret")
    with replacing(tmp_path / "key"):
        pass
    for name in ("secret", "key"):
        assert who_may_read(tmp_path / name) - {files.windows.user_sid(), "LA"} == {"SY"}  # LA is the administrator
    assert len(read_secret(tmp_path / "secret")) == 32


@on_windows
def test_a_secret_is_not_written_to_a_device(tmp_path):
    with pytest.raises(LocalError, match="name of a device"):
        write_new_secret(tmp_path / "NUL")


def test_a_file_is_replaced_although_somebody_reads_it_for_a_moment(tmp_path, monkeypatch):
    (tmp_path / "state").write_bytes(b"old")
    with (tmp_path / "state").open("rb") as reader:
        monkeypatch.setattr(time, "sleep", lambda _: reader.close())
        with replacing(tmp_path / "state") as file:
            file.write(b"new")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("state", b"new")]


def test_a_deep_home_has_room_for_long_names(tmp_path):
    home = resolve_home(tmp_path / ("deep" * 30))
    with replacing(home / ("long" * 40)) as file:
        file.write(b"kept")
    assert (home / ("long" * 40)).read_bytes() == b"kept"
    assert str(home).startswith("\\\\?\\") == (sys.platform == "win32")
    assert files.verbatim(r"\\server\share\a") == files.verbatim(r"\\?\UNC\server\share\a") == r"\\?\UNC\server\share\a"


@on_windows
def test_the_process_behind_a_virtual_environments_launcher_is_found(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    command = [tmp_path / "Scripts" / "python.exe", "-c", "import os; print(os.getpid(), flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as launcher:
        assert int(launcher.stdout.readline()) == python_process(launcher.pid).pid != launcher.pid
        launcher.communicate(b"\n")


@on_windows
def test_a_frozen_child_ends_with_a_parent_that_is_killed():
    with subprocess.Popen(python(FREEZES_ITS_CHILD), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    child.wait(60)


class NotedLock:
    is_held = False

    def hold(self):
        self.is_held = True

    def release(self):
        self.is_held = False


@virtual
async def test_the_machine_is_kept_awake_only_during_and_shortly_after_a_stream():
    tokens = [5]
    lock = NotedLock()
    keeping = asyncio.create_task(awake.keep_awake(lambda: tokens[0], lock))
    held = []
    for computed, wait_s in ((0, 100), (1, 5), (0, awake.LINGER_S - 10), (0, 10), (1, 5)):
        tokens[0] += computed
        await asyncio.sleep(wait_s)
        held.append(lock.is_held)
    keeping.cancel()
    await asyncio.wait([keeping])
    assert [*held, lock.is_held] == [False, True, True, False, True, False]


@needs_unix("inhibitor programs")
def test_a_wake_lock_lasts_as_long_as_its_inhibitor_and_a_refusal_shows(monkeypatch, tmp_path):
    mark = tmp_path / "held"
    monkeypatch.setattr(power, "INHIBITOR", ["sh", "-c", 'touch "$0"; "$1"; rm "$0"', str(mark)])
    lock = power.WakeLock()
    lock.hold()
    wait_until(mark.exists)
    lock.hold()
    lock.release()
    assert not mark.exists()

    monkeypatch.setattr(power, "INHIBITOR", ["false"])
    with pytest.raises(OSError, match="false ended with status 1"):
        wait_until(lock.hold)
    lock.release()


@on_windows
def test_a_wake_lock_sets_the_threads_execution_state():
    import ctypes

    lock = power.WakeLock()
    states = []
    for act in (lock.hold, lock.release):
        lock.hold()
        act()
        states.append(ctypes.windll.kernel32.SetThreadExecutionState(ctypes.c_ulong(1 << 31)) & 1)
    assert states == [1, 0]
