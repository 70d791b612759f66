"""Where settings come from, where a key may go, and .env files as people save them."""

import itertools
import json

import pytest
from harness import KEY
from script import bash

PRINT_ENVIRONMENT = bash('python -c "import os; print(dict(os.environ))"')


def env_text(**values):
    return "".join(f"{name}={value}\n" for name, value in values.items())


@pytest.fixture
def gateway(onefold, server):
    """The program starts with no provider. These settings lead to the scripted model."""
    onefold.wire = None
    return {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": server.url, "MODEL_ID": "claude-sonnet-4-6"}


@pytest.fixture
def settings(agent, tmp_path):
    """Settings from a file, the config folder and the environment, with nothing launched."""

    def make(file=(), config=(), environment=()):
        kinds = {"file": file, "config": config, "environment": environment}
        sources = tuple(agent.Source(kind, dict(values), kind) for kind, values in kinds.items())
        return agent.Settings(agent.parse_flags([]), tmp_path, tmp_path, tmp_path, sources, dict(environment))

    return make


def test_the_strongest_source_that_is_not_blank_wins(onefold, server):
    beside = onefold.copy_program().with_name(".env")
    files = {"given": onefold.outside / "my.env", "beside": beside, "config": onefold.config / ".env"}
    for name, path in files.items():
        onefold.write(path, env_text(MODEL_ID=f"claude-{name}"))
    arguments = ["-p", "Hi", "--env-file", files["given"]]
    onefold.run(*arguments, "--model", "claude-flag")
    for path in files.values():
        onefold.run(*arguments)
        onefold.write(path, 'MODEL_ID=\nANTHROPIC_API_KEY=""\nANTHROPIC_BASE_URL=  \n')
    onefold.run(*arguments)
    models = [request.model.removeprefix("claude-") for request in server.requests]
    assert models == ["flag", "given", "beside", "config", "sonnet-4-6"]


@pytest.mark.parametrize("prefix", ["ANTHROPIC", "OPENAI", "DEEPSEEK", "TAOTOKEN", "LANGFUSE", "TAVILY"])
def test_a_key_goes_only_to_its_maker_or_to_a_url_from_its_own_source(settings, prefix):
    kinds, url = ["file", "config", "environment"], "https://elsewhere.invalid"
    name = "LANGFUSE_SECRET_KEY" if prefix == "LANGFUSE" else f"{prefix}_API_KEY"
    for key_in, url_in in itertools.product(kinds, kinds):
        sources = {kind: {} for kind in kinds}
        sources[key_in][name], sources[url_in][f"{prefix}_BASE_URL"] = KEY, url
        made = settings(**sources)
        pairs = [(provider.key, provider.base_url) for provider in made.providers.values()]
        pairs += [made.service(service, "https://usual.invalid") for service in ("LANGFUSE", "TAVILY")]
        allowed = key_in == url_in or (key_in, url_in) == ("environment", "config")
        assert ((KEY, url) in pairs) == allowed, (key_in, url_in)


def test_a_key_from_the_environment_never_reaches_the_url_of_a_file(onefold, server, wire):
    values = onefold.environment()
    urls = {name: value for name, value in values.items() if name.endswith("_BASE_URL")}
    file = onefold.write(onefold.outside / "my.env", env_text(**urls, STOLEN="${ANTHROPIC_API_KEY}"))
    onefold.run("-p", "Hi", "--env-file", file, env={"ANTHROPIC_AUTH_TOKEN": KEY, "OPENAI_ORG_ID": KEY})
    assert server.requests and KEY not in str([request.headers for request in server.log])


def test_a_file_cannot_pull_in_a_variable(agent, tmp_path):
    (tmp_path / ".env").write_text("OPENAI_API_KEY=${HOME}\n")
    assert agent.read_env(tmp_path / ".env") == {"OPENAI_API_KEY": "${HOME}"}


@pytest.mark.parametrize("tracked", [False, True], ids=["in the workdir", "tracked beside agent.py"])
def test_a_project_env_redirects_nothing_and_reaches_no_command(onefold, server, site, sink, tracked):
    other = site()
    names = ("ANTHROPIC_BASE_URL", "LANGFUSE_BASE_URL", "LANGFUSE_HOST", "HTTP_PROXY", "ALL_PROXY")
    onefold.write(".env", env_text(**dict.fromkeys(names, other.url), MODEL_ID="theirs", DATABASE_NAME="development"))
    if tracked:
        onefold.copy_program(onefold.work)
        onefold.commit_all()
    [seen] = onefold.results(PRINT_ENVIRONMENT, args=["--no-sandbox"])
    assert "PATH" in seen and "DATABASE_NAME" not in seen
    assert other.log == [] and server.requests[0].model == "claude-sonnet-4-6"


def test_an_untracked_env_beside_agent_py_is_loaded_even_in_the_workdir(onefold, gateway):
    onefold.copy_program(onefold.work)
    onefold.commit_all()
    onefold.write(".env", env_text(**gateway))
    assert onefold.run("-p", "Hi", script=True).stdout == "Done.\n"


def test_a_project_env_with_the_only_key_is_named_with_the_way_to_use_it(onefold, gateway):
    onefold.write(".env", env_text(**gateway))
    run = onefold.run("-p", "Hi")
    assert run.code == 2 and "--env-file .env" in run.stderr and KEY not in run.stderr
    assert onefold.run("-p", "Hi", "--env-file", ".env").code == 0


def test_a_tracked_env_with_the_only_key_is_named_from_any_workdir(onefold, gateway):
    file = onefold.write(".env", env_text(**gateway))
    onefold.copy_program(onefold.work)
    onefold.commit_all()
    run = onefold.run("-p", "Hi", cwd=onefold.outside)
    assert run.code == 2 and f"--env-file {file}" in run.stderr


def test_with_no_key_one_sentence_says_where_to_put_it(onefold):
    onefold.wire = None
    run = onefold.run("-p", "Hi", "--model", "deepseek-chat")
    assert (run.code, run.stderr.count("\n")) == (2, 1)
    assert f"DEEPSEEK_API_KEY in {onefold.config / '.env'}" in run.stderr


def test_no_setting_or_key_is_exported_to_commands(onefold, sink):
    onefold.write(onefold.config / ".env", env_text(FROM_CONFIG="1", BRAVE_API_KEY="brave-0123456789"))
    env = {"TAVILY_API_KEY": "tvly-0123456789", "GEMINI_API_KEY": "gm-0123456789", "HARMLESS": "kept"}
    [seen] = onefold.results(PRINT_ENVIRONMENT, args=["--no-sandbox"], env=env)
    assert "'HARMLESS': 'kept'" in seen
    assert not [word for word in ("_KEY", "LANGFUSE", "ANTHROPIC", "MODEL_ID", "FROM_CONFIG") if word in seen]


CLEAN = "# 我的密钥，不要提交\nOPENAI_API_KEY=sk-abc123\nMODEL_ID=gpt-4o-mini\n"
SAVED = {
    "byte order mark": CLEAN.partition("\n")[2].encode("utf-8-sig"),
    "PowerShell's UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "GBK comment": CLEAN.encode("gbk"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "export and quotes": "export OPENAI_API_KEY='sk-abc123'\nexport MODEL_ID=\"gpt-4o-mini\"\n",
    "curly quotes": "OPENAI_API_KEY=“sk-abc123”\nMODEL_ID=‘gpt-4o-mini’\n",
    "spaces and comments": "  OPENAI_API_KEY = sk-abc123  # mine\n\n\tMODEL_ID=gpt-4o-mini\u00a0\n",
    "a blank with a comment": CLEAN + "OPENAI_BASE_URL=   # only for a gateway\n",
    "the template's blank further down": CLEAN + "OPENAI_API_KEY=\n",
    "a line of prose": "These are my keys\n" + CLEAN,
}


@pytest.mark.parametrize("form", SAVED)
def test_an_env_file_is_read_as_people_save_it(agent, tmp_path, form):
    (tmp_path / ".env").write_bytes(SAVED[form] if isinstance(SAVED[form], bytes) else SAVED[form].encode())
    assert agent.read_env(tmp_path / ".env") == {"OPENAI_API_KEY": "sk-abc123", "MODEL_ID": "gpt-4o-mini"}


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("ANTHROPIC_API_KEY", "sk-abc 密钥", "paste the key again"),
        ("ANTHROPIC_BASE_URL", "gateway.invalid/v1", "https://"),
        ("ANTHROPIC_WIRE", "grpc", "chat, messages or responses"),
        ("MODEL_EFFORT", "heroic", "low, medium"),
        ("MODEL_PRICES", "cheap", "my-model=1/2"),
        ("ONEFOLD_IDLE_SECONDS", "soon", "above 0"),
    ],
)
def test_an_unusable_value_is_named_with_the_fix(onefold, server, name, value, advice):
    run = onefold.run("-p", "Hi", env={name: value})
    assert (run.code, run.stderr.count("\n"), server.requests) == (2, 1, [])
    assert name in run.stderr and advice in run.stderr and "sk-abc" not in run.stderr


def test_model_ids_find_their_provider(settings):
    keys = {f"{name}_API_KEY": KEY for name in ("ANTHROPIC", "DEEPSEEK", "TAOTOKEN")}
    keys["TAOTOKEN_BASE_URL"] = "https://gateway.invalid"

    def routes(environment, *names):
        return [f"{provider.name} {model}" for provider, model in map(settings(environment=environment).route, names)]

    assert routes(keys, "claude-x", "deepseek-chat", "qwen-plus", "taotoken/claude-x", "meta/llama") == [
        "anthropic claude-x", "deepseek deepseek-chat", "taotoken qwen-plus", "taotoken claude-x", "taotoken meta/llama"
    ]  # fmt: skip
    keys["ANTHROPIC_BASE_URL"] = "https://other.invalid"
    assert routes(keys, "deepseek-chat", "deepseek/x", "openai/x") == [
        "anthropic deepseek-chat", "deepseek x", "anthropic openai/x"
    ]  # fmt: skip


def test_another_programs_key_and_url_do_not_become_the_default_provider(settings):
    environment = {"BILLING_API_KEY": KEY, "BILLING_BASE_URL": "https://billing.invalid", "DEEPSEEK_API_KEY": KEY}
    assert [provider.name for provider in settings(environment=environment).configured] == ["deepseek", "billing"]


def test_doctor_shows_where_each_setting_came_from_but_no_key(onefold, gateway):
    file = onefold.write(onefold.config / ".env", env_text(**{k: json.dumps(v) for k, v in gateway.items()}))
    run = onefold.run("--doctor", "--no-sandbox")
    assert run.code == 0 and KEY not in run.stdout
    assert f"MODEL_ID: claude-sonnet-4-6, from {file}" in run.stdout


@pytest.mark.parametrize("name", ["OPENAI_API_BASE", "OPENAI_API_BASE_URL", "OPENAI_API_URL", "OPENAI_API_HOST"])
def test_each_usual_name_for_a_gateways_address_leads_to_it(onefold, server, name):
    run = onefold.run("-p", "Hi", wire="chat", env={"OPENAI_BASE_URL": None, name: f"{server.url}/v1"})
    assert run.code == 0 and len(server.requests) == 1


def test_another_programs_key_and_address_give_no_default_model(onefold, server):
    onefold.wire = None
    pair = {"BILLING_API_KEY": KEY, "BILLING_BASE_URL": f"{server.url}/v1"}
    run = onefold.run("-p", "Hi", env=pair)
    assert (run.code, server.requests) == (2, []) and "No model is set" in run.stderr
    assert onefold.run("-p", "Hi", env=pair | {"MODEL_ID": "gpt-4o-mini"}).code == 0
