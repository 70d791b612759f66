"""Onefold as an agent for Harbor: `--agent onefold_agent:Onefold`, with this folder on PYTHONPATH.

The folder has no __init__.py, so that it can never take the place of the `harbor` package.
"""

import contextlib
import json
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, override

from harbor.agents.agent_auth_resolution import ModelConnectionSpec
from harbor.agents.capabilities import AgentCapabilities
from harbor.agents.installed.base import BaseInstalledAgent, with_prompt_template
from harbor.agents.options import Cli, InstalledAgentOptions
from harbor.environments.base import BaseEnvironment
from harbor.models.agent.context import AgentContext
from harbor.models.model_api_format import ModelApiFormat
from pydantic import Field

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]
SOURCES = ("agent.py", "onefold_plugins", "pyproject.toml", "README.md")  # by name, as a .env may lie beside them

INSTALLED = "/installed-agent/onefold"
INSTRUCTION = "/installed-agent/instruction.md"
PROGRAM = f"{INSTALLED}/venv/bin/python -I {INSTALLED}/venv/bin/onefold"  # -I: the task's PYTHONPATH is not ours
UV_BY_PIP = "python3 -m pip install --quiet --no-cache-dir --only-binary :all: --target uv 'uv>=0.14'"
UV_BY_INSTALLER = f"curl -fsSL https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL={INSTALLED}/uv/bin sh"
EVENTS = "events.jsonl"
ERRORS = "stderr.txt"

UNATTENDED = (
    "--no-sandbox",
    "--allow-network",
    "--add-dir=/",
    "--allow=wide-folder",
    "--allow=destructive",
    "--allow=protected",
    "--allow=project-tools",
)
MAKERS = {  # Harbor's name for a provider, and Onefold's
    "anthropic": "anthropic",
    "dashscope": "qwen",
    "deepseek": "deepseek",
    "gemini": "gemini",
    "minimax": "minimax",
    "moonshot": "kimi",
    "ollama": "ollama",
    "openai": "openai",
    "openrouter": "openrouter",
    "zai": "glm",
}
GATEWAY = "gateway"
NO_KEY = "no-key-was-given"  # Onefold takes a URL for a gateway only if it has a key beside it
WIRES = {
    ModelApiFormat.ANTHROPIC_MESSAGES: "messages",
    ModelApiFormat.OPENAI_CHAT_COMPLETIONS: "chat",
    ModelApiFormat.OPENAI_RESPONSES: "responses",
}

type Effort = Literal["low", "medium", "high", "xhigh", "max"]


class Options(InstalledAgentOptions):
    reasoning_effort: Annotated[Effort | None, Cli("--effort")] = Field(None, description="How hard the model thinks.")
    max_steps: Annotated[int | None, Cli("--max-steps")] = Field(None, gt=0, description="Model calls for a task.")
    max_cost: Annotated[float | None, Cli("--max-cost")] = Field(None, gt=0, description="USD for a task.")


def gather_sources(folder: Path) -> None:
    for name in SOURCES:
        if (CHECKOUT / name).is_dir():
            shutil.copytree(CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        else:
            shutil.copyfile(CHECKOUT / name, folder / name)
    shutil.copyfile(HERE / "install.sh", folder / "install.sh")


def read_events(file: Path) -> Iterator[dict[str, Any]]:
    """There is no file if the run never began, and a time limit may cut its last line short."""
    if not file.is_file():
        return
    with file.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):
                yield json.loads(line)


class Onefold(BaseInstalledAgent):
    capabilities = AgentCapabilities(base_url=True, reasoning_effort=True)
    options_model = Options
    MODEL_CONNECTION = ModelConnectionSpec(
        supported_api_formats=list(WIRES),
        base_url_overrides={("moonshot", None): "https://api.moonshot.ai/v1"},  # Onefold's, for Harbor's allowlist
    )

    @staticmethod
    @override
    def name() -> str:
        return "onefold"

    @override
    def get_version_command(self) -> str:
        return f"{PROGRAM} --version"

    @override
    def parse_version(self, stdout: str) -> str:
        return stdout.split()[-1]

    def model_and_settings(self) -> tuple[str, dict[str, str]]:
        """The model as Onefold names it, and the settings of that one provider."""
        connection = self.model_connection
        if not connection.model_id:
            raise ValueError("Onefold needs a model: give --model PROVIDER/ID.")
        provider = MAKERS.get(connection.provider or "", GATEWAY)
        key = connection.api_key
        url = connection.user_supplied_base_url
        if connection.provider and not url:  # Harbor does not read this name for every provider
            url = self._get_env(f"{connection.provider.upper()}_BASE_URL")
        if provider == GATEWAY:
            key = key or NO_KEY
            url = url or connection.candidate_base_url
            if not url:
                raise ValueError(f"No address is known for {self.model_name}: give --base-url and --api-key-name.")
        values = {"API_KEY": key, "BASE_URL": url, "WIRE": WIRES.get(connection.model_api_format)}
        settings = {f"{provider.upper()}_{suffix}": value for suffix, value in values.items() if value}
        return f"{provider}/{connection.model_id}", settings

    async def fetch_uv(self, environment: BaseEnvironment) -> None:
        """Always a uv of our own, as the task's may be older than Python 3.15."""
        by_pip = await environment.exec(UV_BY_PIP, cwd=INSTALLED, user="root")
        if by_pip.return_code == 0:
            return
        self.logger.debug("pip gave no uv: %s", by_pip.stderr or by_pip.stdout)
        curl = await environment.exec("command -v curl", user="root")
        if curl.return_code:
            await self.ensure_system_dependencies(environment, ("curl", "ca_certificates"))
        await self.exec_as_root(environment, UV_BY_INSTALLER)

    @override
    async def install(self, environment: BaseEnvironment) -> None:
        self.model_and_settings()  # a bad model fails before the download
        await self.exec_as_root(environment, f"mkdir -p {INSTALLED}")
        with tempfile.TemporaryDirectory(prefix="onefold-sources-") as folder:
            gather_sources(Path(folder))
            await environment.upload_dir(folder, INSTALLED)
        await self.fetch_uv(environment)
        await self.ensure_system_dependencies(environment, ("bash",))
        await self.exec_as_root(environment, "bash install.sh", cwd=INSTALLED)

    async def upload_instruction(self, environment: BaseEnvironment, instruction: str) -> None:
        with tempfile.TemporaryDirectory(prefix="onefold-instruction-") as folder:
            file = Path(folder, "instruction.md")
            file.write_bytes(instruction.encode())
            await environment.upload_file(file, INSTRUCTION)
        await self.exec_as_root(environment, f"chmod a+r {INSTRUCTION}")

    @override
    @with_prompt_template
    async def run(self, instruction: str, environment: BaseEnvironment, context: AgentContext) -> None:
        model, settings = self.model_and_settings()
        await self.upload_instruction(environment, instruction)
        flags = shlex.join(["--json", f"--model={model}", *UNATTENDED])
        events = shlex.quote(str(self.environment_logs_dir / EVENTS))
        errors = shlex.quote(str(self.environment_logs_dir / ERRORS))
        script = [
            # On stdin the instruction meets no shell, and Onefold takes it for neither a flag nor a command.
            f"{PROGRAM} {flags} {self.build_cli_flags()} < {INSTRUCTION} > {events} 2> {errors}",
            "status=$?",
            # Stuck or at a limit: the work is graded as it stands.
            'case "$status" in 0 | 3) exit 0 ;; esac',
            # Harbor names the error, and decides on a retry, by what is printed.
            f"""grep '^{{"type": "TurnEnded"' {events}""",
            f"tail -n 20 {errors} >&2",
            'exit "$status"',
        ]
        await self.exec_as_agent(environment, "\n".join(script), env=settings)

    @override
    def populate_context_post_run(self, context: AgentContext) -> None:
        replies = []
        for event in read_events(self.logs_dir / EVENTS):
            if event["type"] == "Reply":
                replies.append(event)
            elif event["type"] == "TurnEnded":
                context.metadata = {"outcome": event["outcome"], "detail": event["detail"]}
        if not replies:
            return

        def total(kind: str) -> int:
            return sum(reply["usage"][kind] for reply in replies)

        context.n_input_tokens = total("input") + total("cache_read") + total("cache_write")
        context.n_cache_tokens = total("cache_read")
        context.n_output_tokens = total("output")
        costs = [reply["cost"] for reply in replies]
        context.cost_usd = None if None in costs else sum(costs)  # a part would pass for the whole
