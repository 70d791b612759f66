"""bootstrap.py with real Pythons, pip and uv. A small project and a folder of packages stand in for the registry."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from harness import SOURCE, finish
from isolation import WINDOWS, clean_environment
lazy from uv import find_uv_bin

pytestmark = pytest.mark.skipif(WINDOWS, reason="needs POSIX links and scripts")

NEW_PYTHON = Path(sys._base_executable).resolve()
# Its version is dynamic, as Onefold's is. So uv must run the backend, which "wheels only" would forbid.
PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]

[project]
name = "onefold"
dynamic = ["version", "dependencies", "optional-dependencies", "scripts"]
"""
BACKEND = """
import shutil

def build_editable(folder, *_, **__):
    shutil.copy("onefold-1-py3-none-any.whl", folder)
    return "onefold-1-py3-none-any.whl"
"""
REQUIREMENTS = """Requires-Python: >=3.15
Requires-Dist: converter
Requires-Dist: embedded; extra == "local"
Provides-Extra: mcp
Provides-Extra: local
"""
PROGRAM = """#!python
import json, sys
from importlib.metadata import version

print(json.dumps({"python": sys.version_info[:2], "converter": version("converter"), "arguments": sys.argv[1:]}))
"""


def metadata(name, version):
    return f"Metadata-Version: 2.2\nName: {name}\nVersion: {version}\n"


def write_wheel(folder, name, version, script="", requirements=""):
    stem = f"{name}-{version}"
    files = {
        f"{stem}.dist-info/METADATA": metadata(name, version) + requirements,
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nTag: py3-none-any\n",
    }
    if script:
        files[f"{stem}.data/scripts/{name}"] = script
    files[f"{stem}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in files)
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = 0o100755 << 16
            wheel.writestr(entry, text)


class Clone:
    """A checkout, on a machine whose PATH has no Python."""

    def __init__(self, base):
        self.folder, self.packages, self.programs = base / "my clone 项目", base / "packages", base / "programs"
        self.venv = self.folder / ".venv"
        for folder in (self.folder, self.packages, self.programs):
            folder.mkdir(parents=True)
        SOURCE.with_name("bootstrap.py").copy_into(self.folder)
        (self.folder / "pyproject.toml").write_text(PYPROJECT)
        (self.folder / "backend.py").write_text(BACKEND)
        write_wheel(self.folder, "onefold", "1", PROGRAM, REQUIREMENTS)
        for name in ("dirname", "realpath"):  # for a launcher whose path has a space
            (self.programs / name).symlink_to(shutil.which(name))
        self.env = clean_environment(base) | {"PATH": str(self.programs), "UV_OFFLINE": "1"}
        self.env |= {"UV_FIND_LINKS": str(self.packages), "PIP_FIND_LINKS": str(self.packages), "PIP_NO_INDEX": "1"}
        write_wheel(self.packages, "converter", "1.0")
        write_wheel(self.packages, "uv", "1.0", script=f'#!/bin/sh\nexec "{find_uv_bin()}" "$@"\n')

    def publish_source(self, name, version):
        """A release that would have to be built, and cannot be."""
        entry, data = tarfile.TarInfo(f"{name}-{version}/PKG-INFO"), metadata(name, version).encode()
        entry.size = len(data)
        with tarfile.open(self.packages / f"{name}-{version}.tar.gz", "w:gz") as archive:
            archive.addfile(entry, io.BytesIO(data))

    def install_new_python(self):
        (self.programs / "python3.15").symlink_to(NEW_PYTHON)

    def set_up_as_0_1_0_did(self, python):
        pip = [python, "-m", "pip", "install", "-q", "-t", self.venv / "installer", "uv"]
        venv = [find_uv_bin(), "venv", "-q", "--no-project", "--allow-existing", self.venv, "--python", python]
        for command in (pip, venv):
            subprocess.run(command, env=self.env, check=True)
        (self.venv / "installed-mcp").write_text("the digest of an older pyproject.toml")

    def run(self, python, *arguments, **env):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [python, self.folder / "bootstrap.py", *arguments]
        return finish(subprocess.Popen(command, env=self.env | env, cwd=self.programs, **pipes))


def with_pip(python):
    if subprocess.run([python, "-m", "pip", "--version"], capture_output=True, check=False).returncode:
        pytest.skip(f"needs pip in {python}")
    return python


@pytest.fixture(scope="module")
def old_python():
    python = shutil.which("python3.9") or "/usr/bin/python3"
    is_older = [python, "-c", "import sys; assert sys.version_info < (3, 15)"]
    if not os.path.exists(python) or subprocess.run(is_older, capture_output=True, check=False).returncode:
        pytest.skip("needs an older Python, such as python3.9 in ONEFOLD_TEST_PATH")
    return with_pip(python)


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path)


def refusal(run):
    """The one line that follows the notice of the set-up."""
    notice, line = run.stderr.splitlines()
    assert (run.code, run.stdout, notice[:10]) == (1, "", "Setting up")
    return line


def test_an_old_python_sets_up_a_new_one_once(clone, old_python):
    clone.install_new_python()
    first, second = clone.run(old_python, "-p", "a 'b' 树"), clone.run(old_python)
    assert json.loads(first.stdout) == {"python": [3, 15], "converter": "1.0", "arguments": ["-p", "a 'b' 树"]}
    assert "Setting up" in first.stderr and (second.code, second.stderr) == (0, "")


def test_a_new_python_need_not_be_on_the_path(clone):
    assert json.loads(clone.run(with_pip(NEW_PYTHON)).stdout)["python"] == [3, 15]


def test_the_newest_release_with_a_wheel_is_taken_and_nothing_is_built(clone):
    write_wheel(clone.packages, "converter", "1.1")
    clone.publish_source("converter", "2.0")
    clone.publish_source("embedded", "1.0")
    assert json.loads(clone.run(with_pip(NEW_PYTHON)).stdout)["converter"] == "1.1"


def test_a_changed_project_brings_the_libraries_up_to_date(clone):
    clone.run(with_pip(NEW_PYTHON))
    write_wheel(clone.packages, "converter", "2.0")
    (clone.folder / "pyproject.toml").write_text(PYPROJECT + 'description = "changed"')
    assert json.loads(clone.run(NEW_PYTHON).stdout)["converter"] == "2.0"


def test_without_a_new_python_one_line_says_so_and_a_later_run_works(clone, old_python):
    assert "needs Python 3.15" in refusal(clone.run(old_python))
    clone.install_new_python()
    assert clone.run(old_python).code == 0


def test_an_old_python_is_refused_also_when_it_is_asked_for(clone, old_python):
    clone.install_new_python()
    assert f"ONEFOLD_PYTHON={old_python} is older" in refusal(clone.run(old_python, ONEFOLD_PYTHON=old_python))


def test_an_environment_of_0_1_0_is_rebuilt_but_only_once_a_new_python_is_there(clone, old_python):
    clone.set_up_as_0_1_0_did(old_python)
    (clone.venv / "notes.txt").write_text("mine")
    before = set(clone.venv.rglob("*"))
    assert "needs Python 3.15" in refusal(clone.run(old_python))
    assert before <= set(clone.venv.rglob("*"))

    clone.install_new_python()
    run = clone.run(old_python)
    assert json.loads(run.stdout)["python"] == [3, 15] and "Rebuilding" in run.stderr
    assert os.listdir(clone.venv / "lib") == ["python3.15"] and (clone.venv / "notes.txt").read_text() == "mine"


def test_a_rebuild_lists_the_libraries_that_it_removes(clone, old_python):
    clone.set_up_as_0_1_0_did(old_python)
    write_wheel(clone.packages, "my_library", "2.5.1")
    add = [find_uv_bin(), "pip", "install", "-q", "--python", clone.venv, "my-library"]
    subprocess.run(add, env=clone.env, check=True)
    clone.install_new_python()
    listing = clone.venv / "former-libraries.txt"
    assert str(listing) in clone.run(old_python).stderr
    assert listing.read_text() == "my_library==2.5.1\n"


def test_an_environment_whose_python_has_gone_is_rebuilt(clone):
    clone.run(with_pip(NEW_PYTHON))
    (clone.venv / "bin/python").unlink()
    (clone.venv / "bin/python").symlink_to("/nowhere/python3.15")
    assert clone.run(NEW_PYTHON).code == 0


def test_an_old_environment_that_the_person_made_is_left_alone(clone, old_python):
    clone.install_new_python()
    subprocess.run([old_python, "-m", "venv", "--without-pip", clone.venv], check=True)
    before = sorted(clone.venv.rglob("*"))
    assert "remove it, or set ONEFOLD_VENV" in refusal(clone.run(old_python))
    assert sorted(clone.venv.rglob("*")) == before
