"""A Harbor environment for Linux without Docker: `--env bubblewrap_environment:Bubblewrap`.

A task gets an empty, writable root with this machine's /usr, read-only, in place of its image. It shares this
machine's network, has one user and no resource limits. Each command's processes end with that command.
"""

import asyncio
import io
import os
import shlex
import shutil
import tarfile
import tempfile
from pathlib import Path, PurePosixPath
from subprocess import PIPE, CompletedProcess
from typing import override

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities

SYSTEM = (
    "/usr /bin /sbin /lib /lib64 /etc/alternatives /etc/ld.so.cache /etc/passwd /etc/group"
    " /etc/hosts /etc/resolv.conf /etc/nsswitch.conf /etc/ssl/certs /etc/pki/tls/certs /etc/pki/ca-trust"
).split()
ISOLATION = "--unshare-all --share-net --unshare-user --uid 0 --gid 0 --cap-drop ALL --new-session --die-with-parent"
VARIABLES = {"PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin", "HOME": "/root", "LANG": "C.UTF-8"}
FOLDERS = ("/root", "/tmp", "/var/tmp", "/logs/agent", "/logs/verifier", "/logs/artifacts")


class Bubblewrap(BaseEnvironment):
    root: Path | None = None

    @staticmethod
    @override
    def type() -> str:
        return "bubblewrap"

    @property
    @override
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities()

    @override
    def _validate_definition(self) -> None:
        if not shutil.which("bwrap"):
            raise RuntimeError("bwrap is missing: install bubblewrap.")
        for name in ("Dockerfile", "docker-compose.yaml"):
            if (self.environment_dir / name).exists():
                raise ValueError(f"Bubblewrap cannot build this task's {name}: choose another --env.")

    @property
    def workdir(self) -> str:
        return self.task_env_config.workdir or "/app"

    @override
    async def start(self, force_build: bool) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="onefold-harbor-"))
        await self.pipe(shlex.join(["mkdir", "-p", self.workdir, *FOLDERS]))
        if self.environment_dir.is_dir():
            await self.upload_dir(self.environment_dir, self.workdir)

    @override
    async def stop(self, delete: bool) -> None:
        if self.root and delete:
            await self.enter("find / -xdev -type d ! -perm -u=rwx -exec chmod u+rwx {} \\;", "/", {})
            await asyncio.to_thread(shutil.rmtree, self.root)
            self.root = None

    def options_for(self, cwd: str, variables: dict[str, str]) -> list[str]:
        options = [*ISOLATION.split(), "--bind", str(self.root), "/", "--proc", "/proc", "--dev", "/dev"]
        for path in SYSTEM:
            options += ["--ro-bind-try", path, path]
        for mount in self._host_mounts:
            options += ["--ro-bind" if mount.get("read_only") else "--bind", mount["source"], mount["target"]]
        for name, value in (VARIABLES | variables).items():
            options += ["--setenv", name, value]
        return [*options, "--chdir", cwd]

    async def enter(
        self, command: str, cwd: str, variables: dict[str, str], data: bytes = b""
    ) -> CompletedProcess[bytes]:
        if not self.root:
            raise RuntimeError("The environment is not running.")
        # The options hold keys, so they stay off the command line.
        with tempfile.TemporaryFile() as options:
            options.writelines(os.fsencode(word) + b"\0" for word in self.options_for(cwd, variables))
            options.seek(0)
            line = [shutil.which("bwrap") or "bwrap", "--args", str(options.fileno()), "bash", "-c", command]
            process = await asyncio.create_subprocess_exec(
                *line, stdin=PIPE, stdout=PIPE, stderr=PIPE, env={}, pass_fds=[options.fileno()]
            )
        try:
            output, errors = await process.communicate(data)
        finally:
            if process.returncode is None:  # a time limit cancelled the wait
                process.kill()
            status = await process.wait()
        return CompletedProcess(command, status, output, errors)

    async def pipe(self, command: str, data: bytes = b"") -> bytes:
        """Files pass through a command inside, so that a task's links cannot lead to this machine's files."""
        result = await self.enter(command, "/", {}, data)
        if result.returncode:
            raise RuntimeError(f"{command} failed: {result.stderr.decode(errors='replace')}")
        return result.stdout

    @override
    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self._resolve_user(user) not in (None, "root", 0, "0"):
            raise ValueError("Bubblewrap has no user but root: choose another --env.")
        async with asyncio.timeout(timeout_sec):
            result = await self.enter(command, cwd or self.workdir, self._merge_env(env) or {})
        return ExecResult(
            stdout=result.stdout.decode(errors="replace"),
            stderr=result.stderr.decode(errors="replace"),
            return_code=result.returncode,
        )

    @override
    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        folder = shlex.quote(str(PurePosixPath(target_path).parent))
        await self.pipe(f"mkdir -p {folder} && cat > {shlex.quote(target_path)}", Path(source_path).read_bytes())

    @override
    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w") as archive:
            archive.add(source_dir, ".")
        folder = shlex.quote(target_dir)
        await self.pipe(f"mkdir -p {folder} && tar -xf - --no-same-owner -C {folder}", packed.getvalue())

    @override
    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        data = await self.pipe(f"cat {shlex.quote(source_path)}")
        Path(target_path).parent.mkdir(parents=True, exist_ok=True)
        Path(target_path).write_bytes(data)

    @override
    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        packed = await self.pipe(f"tar -cf - -C {shlex.quote(source_dir)} .")
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            archive.extractall(target_dir, filter="data")
