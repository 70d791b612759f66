"""Set Onefold up in .venv, then run it. Needs only Python 3.9 or later and pip.

    python3 bootstrap.py [AGENT ARGUMENTS]
    python3 bootstrap.py --test [PYTEST ARGUMENTS]

Onefold itself runs on Python 3.15, which uv finds or downloads. This script alone must also run on 3.9.
"""

import os
import sys

HERE = os.path.dirname(os.path.realpath(__file__))
VENV = os.path.realpath(os.environ.get("ONEFOLD_VENV") or os.path.join(HERE, ".venv"))
BIN = os.path.join(VENV, "Scripts" if sys.platform == "win32" else "bin")
PYTHON = os.path.join(BIN, "python.exe" if sys.platform == "win32" else "python")
AGENT = [os.path.join(BIN, "onefold"), *sys.argv[1:]]


def wanted_stamp() -> bytes:
    with open(os.path.join(HERE, "pyproject.toml"), "rb") as file:
        return file.read() + os.fsencode(HERE)


def is_set_up(extras: str) -> bool:
    try:
        with open(os.path.join(VENV, f"installed-{extras}"), "rb") as stamp:
            return stamp.read() == wanted_stamp() and os.path.exists(PYTHON)
    except OSError:
        return False


# A usual launch ends here, as the imports below take longer than Python takes to start.
if __name__ == "__main__" and sys.argv[1:2] != ["--test"] and os.access(AGENT[0], os.X_OK) and is_set_up("mcp"):
    os.execv(AGENT[0], AGENT)  # never on Windows, where its name ends in .exe

import shutil
import signal
import subprocess
from pathlib import Path

PROJECT = Path(HERE)
ENVIRONMENT = Path(VENV)
PROGRAMS = Path(BIN)
INSTALLER = ENVIRONMENT / "installer"
VENV_SETTINGS = ENVIRONMENT / "pyvenv.cfg"
FORMER_LIBRARIES = ENVIRONMENT / "former-libraries.txt"
WANTED_PYTHON = os.environ.get("ONEFOLD_PYTHON") or "3.15"
IS_NEW_ENOUGH = ("-c", "import sys; sys.exit(sys.version_info < (3, 15))")
WHEELS_ONLY = ("--only-binary", ":all:")  # a machine with no wheel of the newest release gets an older one


def succeeds(*command: "str | Path", quiet: bool = False, env: "dict[str, str] | None" = None) -> bool:
    output = subprocess.DEVNULL if quiet else sys.stderr
    return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env).returncode == 0


def installer() -> Path:
    """uv, in a folder of its own, so that nothing goes into the system's Python."""
    install = (sys.executable, "-m", "pip", "install", "-qq", *WHEELS_ONLY, "--target", INSTALLER, "uv")
    if not any(INSTALLER.glob("*/uv*")) and not succeeds(*install):
        sys.exit("pip could not install uv. Check that pip is installed, the network, and your package mirror.")
    return next(path for path in INSTALLER.glob("*/uv*") if path.stem == "uv" and path.is_file())


def uv_environment() -> dict[str, str]:
    """uv does not read pip's settings, where a package mirror usually is, and looks for Pythons on the PATH."""
    asked = subprocess.run([sys.executable, "-m", "pip", "config", "get", "global.index-url"], capture_output=True)
    mirror = os.environ.get("PIP_INDEX_URL") or asked.stdout.decode().strip()
    path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    return ({"UV_DEFAULT_INDEX": mirror} if mirror else {}) | dict(os.environ) | {"PATH": path}


def is_ours_to_replace() -> bool:
    """Whether the folder holds no environment yet, or one that this script made."""
    if not VENV_SETTINGS.is_file():
        return not PROGRAMS.exists()
    return INSTALLER.is_dir() and b"\nuv = " in VENV_SETTINGS.read_bytes()


def require_python(uv: Path, env: dict[str, str]) -> None:
    """Have uv find the wanted Python, or download it."""
    run = (uv, "run", "--no-project", "--isolated", "--python", WANTED_PYTHON, "python")
    if succeeds(*run, *IS_NEW_ENOUGH, quiet=True, env=env):
        return
    if os.environ.get("ONEFOLD_PYTHON"):
        sys.exit(f"Onefold needs Python 3.15, and ONEFOLD_PYTHON={WANTED_PYTHON} is older or missing: unset it.")
    sys.exit("Onefold needs Python 3.15, and uv could not download it: install it, or set UV_PYTHON_INSTALL_MIRROR.")


def record_libraries() -> None:
    """Read from the folders' names, as the old Python may be gone. Appended, as a rebuild may be cut short."""
    pattern = "Lib/site-packages/*.dist-info" if sys.platform == "win32" else "lib/*/site-packages/*.dist-info"
    with FORMER_LIBRARIES.open("a", encoding="utf-8") as file:
        for folder in sorted(ENVIRONMENT.glob(pattern)):
            print(folder.stem.replace("-", "==", 1), file=file)


def empty_environment() -> None:
    record_libraries()
    print("Rebuilding it on Python 3.15. Libraries that you added must be installed again.", file=sys.stderr)
    print(f"All that it held are listed in {FORMER_LIBRARIES}.", file=sys.stderr)
    for stamp in ENVIRONMENT.glob("installed-*"):
        stamp.unlink()
    for folder in (PROGRAMS, ENVIRONMENT / ("Lib" if sys.platform == "win32" else "lib")):
        if folder.exists():
            shutil.rmtree(folder)


def create_environment(env: dict[str, str]) -> None:
    """An environment on an older Python is replaced, but not before the new Python is there."""
    if not is_ours_to_replace():
        sys.exit(f"Onefold needs Python 3.15, but {ENVIRONMENT} has another: remove it, or set ONEFOLD_VENV elsewhere.")
    uv = installer()
    require_python(uv, env)
    if VENV_SETTINGS.is_file():
        empty_environment()
    create = (uv, "venv", "-q", "--no-project", "--allow-existing", "--python", WANTED_PYTHON, ENVIRONMENT)
    if not succeeds(*create, env=env):
        sys.exit(f"Could not create {ENVIRONMENT}.")


def install_libraries(extras: str, env: dict[str, str]) -> None:
    options = ("-q", "--upgrade", "--compile-bytecode", "--python", PYTHON)
    install = (installer(), "pip", "install", *options, *WHEELS_ONLY, "--no-binary", "onefold", "--editable")
    # The embedded model has no build for some machines, and everything else works without it.
    if succeeds(*install, f"{PROJECT}[{extras},local]", quiet=True, env=env):
        return
    if not succeeds(*install, f"{PROJECT}[{extras}]", env=env):
        sys.exit("The libraries could not be installed; the reason is above.")


def set_up(extras: str) -> None:
    wanted = wanted_stamp()
    if is_set_up(extras):
        return
    print(f"Setting up {ENVIRONMENT}. This happens once.", file=sys.stderr)
    env = uv_environment()
    if not (os.path.exists(PYTHON) and succeeds(PYTHON, *IS_NEW_ENOUGH, quiet=True)):
        create_environment(env)
    install_libraries(extras, env)
    (ENVIRONMENT / f"installed-{extras}").write_bytes(wanted)


def main() -> None:
    if sys.argv[1:2] == ["--test"]:
        set_up("mcp,test")
        os.chdir(PROJECT)
        command = [PYTHON, "-m", "pytest", "-q", "-n", "auto", *sys.argv[2:]]
    else:
        set_up("mcp")
        command = AGENT
    if sys.platform != "win32":
        os.execv(command[0], command)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the agent's to handle
    sys.exit(subprocess.call(command))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        sys.exit(f"Set-up failed: {error}")
