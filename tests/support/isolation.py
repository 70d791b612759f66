"""Cuts the test process off from the developer's keys, home folder and network. conftest.py calls isolate().

Variables named ONEFOLD_TEST_* survive. Two are read here:

    ONEFOLD_TEST_NETWORK=1    stay on the machine's network, for live tests
    ONEFOLD_TEST_PATH=DIRS    more folders for PATH, such as the one that holds node
"""

import atexit
import contextlib
import ctypes
import os
import shutil
import signal
import socket
import stat
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
lazy import fcntl

WINDOWS = sys.platform == "win32"
SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1
CAPABILITY_VERSION_3 = 0x20080522
# What the system needs to start a program at all.
SYSTEM = ("LD_LIBRARY_PATH",)
if WINDOWS:
    SYSTEM = ("PATH", "PATHEXT", "COMSPEC", "SYSTEMROOT", "SYSTEMDRIVE", "WINDIR", "TEMP", "TMP", "USERNAME", "OS")
    SYSTEM += ("PROGRAMFILES", "PROCESSOR_ARCHITECTURE")
    SYSTEM += ("PYTHONUTF8",)  # wine.sh sets it, so that a rig on 3.14 has the default of 3.15
    SYSTEM += tuple(name for name in os.environ if name.startswith("WINE"))  # Wine finds its own DLLs by these
DEAD_PROXY = {
    **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), "http://127.0.0.1:9"),
    "NO_PROXY": "127.0.0.1,localhost,::1",
}


def scratch_folder():
    """A new folder that any user can enter. It is not under /tmp, which the sandbox hides."""
    folder = Path(tempfile.mkdtemp(prefix="onefold-test-", dir=None if WINDOWS else "/var/tmp")).resolve()
    folder.chmod(0o755)
    return folder


def remove(folder):
    """Delete a scratch folder, whatever permissions a test left in it."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent, folders, files in folder.walk():
        for path in (parent / name for name in folders + files):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)


def home_variables(home):
    if not WINDOWS:
        return {"HOME": str(home)}
    folders = {"APPDATA": home / "AppData/Roaming", "LOCALAPPDATA": home / "AppData/Local"}
    folders |= {"WIN_PD_OVERRIDE_APPDATA": folders["APPDATA"], "WIN_PD_OVERRIDE_LOCAL_APPDATA": folders["LOCALAPPDATA"]}
    return {name: str(path) for name, path in {"HOME": home, "USERPROFILE": home, **folders}.items()}


def clean_environment(home):
    """All that a process under test inherits."""
    environment = {name: os.environ[name] for name in SYSTEM if name in os.environ}
    system_path = environment.get("PATH", "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin")
    path = [str(Path(sys.executable).parent), *os.environ.get("ONEFOLD_TEST_PATH", "").split(os.pathsep)]
    environment["PATH"] = os.pathsep.join(filter(None, dict.fromkeys(path + system_path.split(os.pathsep))))
    if not WINDOWS:
        environment["LANG"] = "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8"
    return environment | home_variables(home) | ({} if in_namespace() else DEAD_PROXY)


def current_namespace():
    return os.readlink("/proc/thread-self/ns/net")


def in_namespace():
    """Whether loopback is the only network that this process has."""
    return "ONEFOLD_TEST_NAMESPACE" in os.environ and os.environ["ONEFOLD_TEST_NAMESPACE"] == current_namespace()


def enter_namespace():
    """Move into a new network namespace with loopback up. An ordinary user gets there by a user namespace."""
    uid, gid = os.geteuid(), os.getegid()
    os.unshare(os.CLONE_NEWNET | (os.CLONE_NEWUSER if uid else 0))
    if uid:
        for name, text in {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}.items():
            Path("/proc/self", name).write_text(text)
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    if uid:  # a new user namespace grants every capability, which would void tests of file permissions
        ctypes.CDLL(None).capset(struct.pack("Ii", CAPABILITY_VERSION_3, 0), bytes(24))
    os.environ["ONEFOLD_TEST_NAMESPACE"] = current_namespace()


def leave_network():
    # Some systems allow the namespace but not its loopback, and there is no way back. So a child tries first.
    if subprocess.run([sys.executable, "-I", __file__], env={}, capture_output=True, check=False).returncode == 0:
        # An ordinary user's xdist worker has threads and is refused. It stays in its controller's namespace.
        with contextlib.suppress(OSError):
            enter_namespace()


def let_children_hang_up():
    """Under nohup, keep this process deaf to SIGHUP but not its children: they inherit SIG_IGN, and no handler."""
    if not WINDOWS and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


def isolate():
    let_children_hang_up()
    if sys.platform == "linux" and not os.environ.get("ONEFOLD_TEST_NETWORK"):
        leave_network()
    home = scratch_folder()
    atexit.register(remove, home)
    kept = {name: value for name, value in os.environ.items() if name.startswith(("ONEFOLD_TEST_", "PYTEST_"))}
    environment = clean_environment(home) | kept
    os.environ.clear()
    os.environ.update(environment)


if __name__ == "__main__":
    enter_namespace()
