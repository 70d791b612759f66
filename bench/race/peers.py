"""How to launch each agent of the race. To add one, add a row to PEERS."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = Path(os.environ.get("PEERS") or Path.home() / ".cache/onefold-peers")
MODEL_PORT, TRACE_PORT = 18080, 18081  # every trial has a network namespace of its own
URL = f"http://127.0.0.1:{MODEL_PORT}"
KEY = "sk-dummy-0123456789abcdefghij"
MODEL = "claude-sonnet-4-6"
ANTHROPIC = {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": URL}
CODEX_CONFIG = f"""model = "gpt-5.5"
model_provider = "scripted"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.daemon_updates = false
[model_providers.scripted]
name = "scripted"
base_url = "{URL}/v1"
env_key = "OPENAI_API_KEY"
wire_api = "responses"
[projects."@WORK@"]
trust_level = "trusted"
"""
CLAUDE_CONFIG = {
    "hasCompletedOnboarding": True,
    "customApiKeyResponses": {"approved": [KEY[-20:]]},
    "projects": {"@WORK@": {"hasTrustDialogAccepted": True}},
}
CLAUDE_SWITCHES = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "DISABLE_TELEMETRY",
    "DISABLE_AUTOUPDATER",
    "DISABLE_ERROR_REPORTING",
)


@dataclass
class Peer:
    command: list[str]  # alone, it starts the interactive mode
    headless: list[str]  # added for one unattended turn; the task comes last
    ready: str  # a regex that matches the screen once the prompt is drawn; empty if it has none
    env: dict[str, str]
    files: dict[str, str] = field(default_factory=dict)  # written under HOME; @WORK@ is the workdir
    traces: bool = False
    has_early_prompt: bool = False  # which takes typing before its line editor has loaded


def node_program(name):
    return f"{ROOT}/{name}/node_modules/.bin/{name}"


PEERS = {
    "pi": Peer(
        [node_program("pi"), "--model", f"anthropic/{MODEL}"],
        ["-p"],
        "sonnet",
        {"ANTHROPIC_API_KEY": KEY, "PI_OFFLINE": "1", "PI_TELEMETRY": "0"},
        {".pi/agent/models.json": json.dumps({"providers": {"anthropic": {"baseUrl": URL}}})},
    ),
    "claude": Peer(
        [node_program("claude"), "--model", MODEL],
        ["--allowedTools=Bash,Edit,Read", "-p"],
        "❯",
        ANTHROPIC | dict.fromkeys(CLAUDE_SWITCHES, "1"),
        {".claude.json": json.dumps(CLAUDE_CONFIG)},
    ),
    "codex": Peer(
        [node_program("codex")], ["exec"], "›", {"OPENAI_API_KEY": KEY}, {".codex/config.toml": CODEX_CONFIG}
    ),
    "sdk": Peer([f"{ROOT}/sdk/bin/python", f"{HERE}/sdk_loop.py"], [], "you>", ANTHROPIC, traces=True),
    "wire": Peer([f"{ROOT}/onefold/bin/python", f"{HERE}/wire_only.py"], [], "", {**ANTHROPIC, "MODEL_ID": MODEL}),
    "onefold": Peer(  # as installed, with its sandbox, log and tracing on
        [f"{ROOT}/onefold/bin/onefold", "--max-steps", "500"],
        ["-p"],
        "❯",
        {**ANTHROPIC, "MODEL_ID": MODEL},
        traces=True,
        has_early_prompt=True,
    ),
}
