"""The real `harbor run`, with the adapter, the bubblewrap environment and the example task of bench/harbor.

ONEFOLD_TEST_HARBOR names the `harbor` program, installed in an environment of its own.
ONEFOLD_TEST_WHEELS names a folder of wheels, as the tests have no network. In the clone, on Python 3.15:

    pip download --only-binary :all: --dest FOLDER . hatchling uv
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import SOURCE
from isolation import clean_environment, in_namespace, remove, scratch_folder
from script import Error, Reply, Usage, bash, edit, read, write

PROGRAM = os.environ.get("ONEFOLD_TEST_HARBOR")
WHEELS = os.environ.get("ONEFOLD_TEST_WHEELS")
ADAPTER = SOURCE.parent / "bench/harbor"
CLAUDE = "anthropic/claude-sonnet-4-6"
KEYS = {name: f"dummy-{name.lower()}" for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "ZAI_API_KEY", "MY_KEY")}
FIX = edit("total.sh", "((number))", "((total + number))")

pytestmark = [
    pytest.mark.skipif(not PROGRAM, reason="ONEFOLD_TEST_HARBOR is not set"),
    pytest.mark.skipif(not WHEELS, reason="ONEFOLD_TEST_WHEELS is not set"),
    pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap"),
    pytest.mark.skipif(not in_namespace(), reason="needs a network namespace"),
]


class Harbor:
    def __init__(self, folder, server):
        self.folder = folder
        self.task = shutil.copytree(ADAPTER / "example", folder / "example")
        self.env = clean_environment(folder) | KEYS
        self.env |= {"ANTHROPIC_BASE_URL": server.url, "PYTHONPATH": str(ADAPTER), "TMPDIR": str(folder)}
        self.env |= {"HARBOR_TELEMETRY": "off", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}

    def offline_flags(self):
        """The task's environment gets this Python and the wheels, in place of downloads."""
        shared = {sys.base_prefix: sys.base_prefix, str(Path(WHEELS).resolve()): "/wheels"}
        mounts = [{"type": "bind", "source": ours, "target": its, "read_only": True} for ours, its in shared.items()]
        variables = [f"PATH={sys.base_prefix}/bin:/usr/bin:/bin", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels"]
        variables += ["UV_OFFLINE=1", "UV_FIND_LINKS=/wheels", "ONEFOLD_BACKOFF_SECONDS=0.01"]
        return ["--mounts", json.dumps(mounts), *(f"--agent-env={variable}" for variable in variables)]

    def run(self, *flags, model=CLAUDE):
        command = [PROGRAM, "run", "--path", self.task, "--model", model, "--job-name", "job", "--yes"]
        command += ["--agent", "onefold_agent:Onefold", "--env", "bubblewrap_environment:Bubblewrap"]
        command += [*self.offline_flags(), *flags]
        done = subprocess.run(command, cwd=self.folder, env=self.env, capture_output=True, text=True, check=False)
        results = list(self.folder.glob("jobs/job/*/result.json"))
        assert len(results) == 1, done.stdout + done.stderr
        self.trial = results[0].parent
        result = json.loads(results[0].read_bytes())
        self.error = result["exception_info"]
        self.agent = result["agent_result"]
        self.version = result["agent_info"]["version"]
        self.reward = result["verifier_result"] and result["verifier_result"]["rewards"]["reward"]

    def events(self, kind):
        lines = (self.trial / "agent/events.jsonl").read_bytes().splitlines()
        return [event for event in map(json.loads, lines) if event["type"] == kind]


@pytest.fixture
def harbor(server):
    folder = scratch_folder()
    yield Harbor(folder, server)
    remove(folder)


def test_a_solved_task_has_its_reward_tokens_and_cost(harbor, server, agent):
    server.key = KEYS["ANTHROPIC_API_KEY"]
    server.script = [Reply(calls=[FIX], usage=Usage(100, 10, 0, 2000)), Reply("Fixed.", usage=Usage(50, 5, 2000, 0))]
    harbor.run()
    assert not harbor.error, harbor.error["exception_message"]
    assert harbor.reward == 1
    assert harbor.version == agent.__version__
    assert [harbor.agent[f"n_{kind}_tokens"] for kind in ("input", "cache", "output")] == [4150, 2000, 15]
    assert harbor.agent["cost_usd"] == pytest.approx((150 * 3 + 15 * 15 + 2000 * 0.3 + 2000 * 3.75) / 1e6)
    assert not list(harbor.folder.glob("onefold-*"))
    for file in harbor.folder.glob("jobs/**"):
        assert file.is_dir() or server.key.encode() not in file.read_bytes()


@pytest.mark.parametrize("start", ["/init", "--version", "!touch /app/ran"])
def test_an_instruction_stays_text_and_an_unsolved_task_gets_nothing(harbor, server, start):
    text = f"{start} 'a\" $(touch /app/ran) `touch /app/ran`; {{{{ x }}}} \\ 汉字\nEOF\n" + "word " * 40_000 + "end"
    (harbor.task / "instruction.md").write_text(text)
    server.script = [bash("ls -A"), "I give up."]
    harbor.run()
    assert not harbor.error, harbor.error["exception_message"]
    assert harbor.reward == 0
    assert server.requests[0].texts("user")[-1] == text
    assert server.requests[1].results[0].split() == ["total.sh"]


def test_nothing_asks_and_only_one_key_arrives(harbor, server):
    names = bash("cat /proc/[0-9]*/environ | tr '\\0' '\\n' | cut -d= -f1 | grep -E '_KEY$|_BASE_URL$' | sort -u")
    steps = [names, write("/etc/made.conf"), read("/etc/made.conf"), write(".git/config"), bash("rm -rf /app/.git")]
    server.script = [*steps, "Done."]
    harbor.run()
    results = harbor.events("ToolResult")
    assert [result["text"] for result in results if result["error"] or result["refused"]] == []
    assert results[0]["text"].split() == ["ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL"]


def test_without_pip_uv_comes_from_its_installer_and_plug_ins_load(harbor, server):
    installer = 'python3.15 -m pip install -q --target "$(dirname "$UV_UNMANAGED_INSTALL")" uv'
    stand_ins = {"python3": "exit 127", "curl": f"touch /logs/agent/fetched; echo '{installer}'"}
    files = {f"bin/{name}": f"#!/bin/sh\n{script}\n" for name, script in stand_ins.items()}
    files[".agents/skills/sums/SKILL.md"] = "---\nname: sums\ndescription: How totals are added up\n---\n"
    for name, text in files.items():
        file = harbor.task / "environment" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755)
    harbor.run(f"--agent-env=PATH=/app/bin:{sys.base_prefix}/bin:/usr/bin:/bin")
    assert (harbor.trial / "agent/fetched").exists()
    assert "How totals are added up" in server.requests[0].system


def test_a_limit_is_an_ordinary_end(harbor, server):
    server.script = [FIX]
    harbor.run("--agent-kwarg", "max_steps=1", "--effort", "low")
    assert not harbor.error, harbor.error["exception_message"]
    assert harbor.reward == 1
    assert harbor.agent["metadata"]["outcome"] == "limit"
    assert server.requests[0].body["output_config"] == {"effort": "low"}


@pytest.mark.parametrize(
    ("failure", "status", "kind"),
    [
        (Error(429, "Rate limit"), 1, "ApiRateLimitError"),
        (Error(401, "Invalid API key"), 2, "AgentAuthenticationError"),
    ],
)
def test_a_failing_provider_is_an_error(harbor, server, failure, status, kind):
    server.script = [bash("true")]
    server.fallback = failure
    harbor.run()
    assert harbor.error["exception_type"] == kind
    assert f"(exit {status})" in harbor.error["exception_message"]
    assert harbor.agent["n_output_tokens"] == 20


def test_tokens_are_counted_after_a_time_limit(harbor, server):
    server.script = [bash("sleep 100")]
    harbor.run("--agent-timeout-multiplier", "0.05")
    assert harbor.error["exception_type"] == "AgentTimeoutError"
    assert harbor.agent["n_output_tokens"] == 20


def test_a_summary_is_counted(harbor, server):
    server.script = [Reply("Let me think. " * 2000, [bash(f"echo {step}")]) for step in range(5)]
    harbor.run("--agent-env", "MODEL_WINDOWS=claude-sonnet-4-6=32000")
    assert any(reply["aside"] for reply in harbor.events("Reply"))
    assert harbor.agent["n_output_tokens"] == 20 * len(server.requests)


def test_a_maker_that_harbor_names_otherwise(harbor, server):
    harbor.env["ZAI_BASE_URL"] = f"{server.url}/v1"
    harbor.run(model="zai/glm-5.4")
    [request] = server.requests
    assert (request.wire, request.model, request.key) == ("chat", "glm-5.4", KEYS["ZAI_API_KEY"])


def test_a_gateway_with_a_model_of_no_known_price(harbor, server):
    flags = ["--base-url", f"{server.url}/v1", "--api-key-name", "MY_KEY", "--api-format", "openai_responses"]
    harbor.run(*flags, model="acme/unheard-of")
    [request] = server.requests
    assert (request.wire, request.model, request.key) == ("responses", "acme/unheard-of", KEYS["MY_KEY"])
    assert harbor.agent["cost_usd"] is None
    assert harbor.agent["n_output_tokens"] == 20


def test_a_model_with_no_address_is_refused(harbor, server):
    harbor.run(model="acme/unheard-of")
    assert "give --base-url" in harbor.error["exception_message"]
    assert not server.requests
