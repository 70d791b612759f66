"""Secret values reach no command's environment, model, log or trace, and a mask is never written to a file."""

import base64
import importlib.util
import random
import re
import string
from pathlib import Path

import pytest
from harness import KEY
from hypothesis import given, settings
from hypothesis import strategies as st
from sandboxes import commands, each_sandbox, each_shell, flags_for, linux_only, use
from script import bash, call
from workspaces import changes_of, workspace_of

TOKEN, PASSWORD, UNNAMED = "dummy-token-4f9a71", "dummy-pass-83c1", "dummy_0a1B2c3D4e5F6g7H8i9J0kLm"
ENV = f"API_TOKEN={TOKEN}\nDATABASE_URL=postgres://app:{PASSWORD}@db/app\nSTRIPE={UNNAMED}\nREGION=north-west-1\n"


@linux_only
@each_shell
def test_commands_inherit_no_key_no_setting_and_nothing_from_the_projects_env(onefold, sink, sandbox):
    use(onefold, sandbox)
    onefold.write(".env", ENV)
    withheld = {"GITHUB_TOKEN": "dummy-1", "DB_PASSWORD": "dummy-2", "TAVILY_API_KEY": "dummy-3", "A": "x://u:p@h"}
    [listing] = commands(onefold, "env", env=withheld | {"ORDINARY": "kept"}, args=flags_for(sandbox))
    names = {line.partition("=")[0] for line in listing.split("\n")}
    assert "ORDINARY" in names
    assert not names & {*withheld, "API_TOKEN", "DATABASE_URL", "REGION", "MODEL_ID", "ONEFOLD_SANDBOX"}
    assert not any(name.startswith(("ANTHROPIC_", "LANGFUSE_")) for name in names)


@linux_only
@each_shell
def test_secrets_are_masked_for_the_model_the_screen_the_log_and_the_trace(onefold, server, sink, sandbox):
    use(onefold, sandbox)
    onefold.write(".env", ENV.partition("\n")[0])
    onefold.write("service/.env", ENV)
    onefold.write("leak.txt", f"{ENV}ours={KEY}\n")
    server.script = [
        bash("cat leak.txt service/.env"),
        call("read_file", path="leak.txt"),
        bash("grep --color=always dummy leak.txt; exit 1"),
        bash("cat $(yes leak.txt | head -2000)"),
        call("edit_file", path="leak.txt", old_text="north", new_text="south"),
    ]
    run = onefold.run("-p", f"My token is {TOKEN}", "--json", *flags_for(sandbox))
    assert run.code == 0
    first = server.requests[-1].results[0]
    assert "[hidden:API_TOKEN]" in first and "app:[hidden:DATABASE_URL]@db" in first and "north-west-1" in first
    [log] = onefold.data.rglob("*.jsonl")
    for place in (server.requests[-1].raw, run.raw_stdout, run.raw_stderr, log.read_bytes(), sink.raw):
        assert not [secret for secret in (TOKEN, PASSWORD, UNNAMED, KEY) if secret.encode() in place]
    assert b"hidden:API_TOKEN" in sink.raw


def test_a_mask_is_never_written_back(onefold):
    onefold.write(".env", ENV)
    onefold.write("config.ini", f"token = {TOKEN}\nlevel = 1\n")
    shown, _, _, *refused = onefold.results(
        call("read_file", path="config.ini"),
        lambda request: call("write_file", path="config.ini", content=request.results[-1].replace("= 1", "= 2")),
        call("edit_file", path="config.ini", old_text="token = [hidden:API_TOKEN]", new_text="t = [hidden:API_TOKEN]"),
        call("write_file", path="copy.ini", content="[hidden:API_TOKEN]"),
        call("edit_file", path="config.ini", old_text="level", new_text="[hidden:DATABASE_URL]"),
        bash("echo [hidden:API_TOKEN] > config.ini"),
        args=["--no-sandbox"],
    )
    assert shown == "token = [hidden:API_TOKEN]\nlevel = 1\n"
    assert all("stands for a secret" in result for result in refused)
    assert onefold.read("config.ini") == f"t = {TOKEN}\nlevel = 2\n"
    assert not (onefold.work / "copy.ini").exists()


@linux_only
def test_the_agents_env_file_in_the_workdir_is_masked_under_landlock(onefold):
    use(onefold, "landlock")
    onefold.write("keys.txt", f"TAVILY_API_KEY={TOKEN}\n")
    command, tool = onefold.results(
        bash("cat keys.txt"), call("read_file", path="keys.txt"), args=["--env-file", "keys.txt"]
    )
    assert TOKEN not in command and "protected" in tool


def test_a_secret_that_the_model_makes_up_is_written_as_it_is(onefold):
    content = f"JWT_SECRET={UNNAMED}\nKEY = 'sk-test-{UNNAMED}'\n"
    onefold.results(call("write_file", path="fixture.txt", content=content))
    assert onefold.read("fixture.txt") == content


def leaks(onefold, server, *secrets):
    places = [request.raw for request in server.requests] + [log.read_bytes() for log in onefold.data.rglob("*.jsonl")]
    return [secret for secret in secrets if any(secret.encode() in place for place in places)]


@linux_only
@each_sandbox
def test_env_files_count_from_the_repositorys_root_down(onefold, server, sandbox):
    use(onefold, sandbox)
    onefold.write("api/build/CACHEDIR.TAG")
    onefold.commit_all()
    values = {name: f"{UNNAMED}{len(name)}" for name in (".env", "web/.env.local", "api/build/.env")}
    for name, value in values.items():
        onefold.write(name, f"VALUE={value}\n")
    [shown] = commands(onefold, "cat ../.env ../web/.env.local build/.env", cwd=onefold.work / "api")
    assert shown.count("hid") == 3 and not leaks(onefold, server, *values.values())
    if sandbox == "bubblewrap":
        commands(onefold, "echo > build/.env", cwd=onefold.work / "api")
        assert onefold.read("api/build/.env").startswith("VALUE=")


def test_env_files_are_found_in_a_tree_too_large_for_snapshots(agent, monkeypatch):
    monkeypatch.setattr(agent, "MAX_TREE_FILES", 2)
    with workspace_of(agent) as workspace:
        for name in "abcd":
            (workspace.workdir / name).mkdir()
            (workspace.workdir / name / ".env").write_text(f"VALUE={UNNAMED}{name}\n")
        changes_of(workspace, lambda: None)
        assert len(workspace.hidden) == 4 and UNNAMED not in workspace.secrets.mask(f"{UNNAMED}d")


@linux_only
def test_commented_overridden_and_oddly_named_settings_are_masked_under_landlock(onefold, server):
    use(onefold, "landlock")
    onefold.write(
        ".env", "# OLD_API_KEY=dummy-old-91c4\nAPI_KEY=dummy-one-77ab\nAPI_KEY=dummy-two-5e0f\nDB_PW=swordfish\n"
    )
    [shown] = commands(onefold, "grep -rn 'KEY\\|PW' .")
    assert shown.count("[hidden:") == 4
    assert not leaks(onefold, server, "old-91c4", "one-77ab", "two-5e0f", "swordfish")


@linux_only
@each_sandbox
def test_secrets_are_masked_by_shape_whichever_file_or_command_shows_them(onefold, server, sandbox):
    use(onefold, sandbox)
    random_text = random.Random(5)
    parts = ["".join(random_text.choices(string.ascii_letters + string.digits, k=64)) for _ in range(12)]
    dashes = "-" * 5
    key = "\n".join([f"{dashes}BEGIN RSA PRIVATE KEY{dashes}", *parts[:4], f"{dashes}END RSA PRIVATE KEY{dashes}\n"])
    files = {
        "deploy/key.txt": key,
        ".npmrc": f"//registry.example.com/:_authToken={parts[4][:36]}\n",
        ".envrc": f"export SERVICE_PASSWORD={parts[5][:10]}\n",
        "prod.env": f"# STRIPE_SECRET={parts[6][:12]}\n",
        "notes.md": f"Use ghp_{parts[7][:36]} or redis://default:{parts[8][:14]}@cache.internal:6379.\n",
        onefold.home / "other/.env": f"SESSION_SECRET={parts[9][:12]}\n",
        onefold.home / ".bashrc": f'export SERVICE_TOKEN="{parts[10][:24]}"\n',
    }
    onefold.commit_all()
    onefold.git("remote", "add", "origin", f"https://{parts[11][:40]}@git.example.com/a/b.git")
    paths = [onefold.write(name, content) for name, content in files.items()]
    results = onefold.results(
        call("read_file", path="deploy/key.txt", offset=3, limit=1),
        [*(bash(f"cat {path}") for path in paths), bash("git remote -v"), bash("grep -rn . deploy")],
    )
    assert all("[hidden:" in result for result in results)
    assert not leaks(onefold, server, *(part[:10] for part in parts))


@linux_only
def test_a_secret_is_masked_in_a_header_and_in_an_encoded_file(onefold, site):
    onefold.write("settings.txt", f"{'An ordinary line.' * 9}\nAPI_TOKEN={TOKEN}\n")
    onefold.write("plain.txt", "Nothing secret is in this line.")
    port = site().port
    lines = [f"curl -sv -u me:$API_TOKEN localhost:{port}", "base64 settings.txt", "base64 plain.txt"]
    allowed = ["--allow-env", "API_TOKEN", "--allow-network"]
    header, block, plain = commands(onefold, *lines, env={"API_TOKEN": TOKEN}, args=allowed)
    assert "Authorization: Basic [hidden:ENCODED]" in header
    assert block == "[hidden:ENCODED.1]"
    assert base64.b64decode(plain) == b"Nothing secret is in this line."


def test_the_lines_around_an_encoded_secret_stay_and_do_not_shield_it(agent):
    secret = f"API_TOKEN={TOKEN}".ljust(60).encode()
    digits, block, digest = secret.hex(), base64.b64encode(secret).decode(), "9f" * 32
    for before, encoded, after in [
        ("", f"{digits[:60]}\n{digits[60:]}", "\nDone"),
        ("blob=", block, "\nDEBUG=true"),
        ("", block, "\nDone"),
        (f"{digest}\n", block, ""),
    ]:
        secrets = agent.Secrets()
        secrets.learn({"API_TOKEN": TOKEN})
        assert secrets.mask(before + encoded + after) == f"{before}[hidden:ENCODED]{after}"


ENCODERS = [base64.b64encode, base64.encodebytes, lambda data: data.hex().encode()]
WORDS = st.text(string.ascii_letters + " \n密码", max_size=200)


@settings(derandomize=True, database=None, deadline=None)
@given(WORDS, WORDS, st.sampled_from(ENCODERS), st.booleans())
def test_an_encoded_secret_is_masked_wherever_it_lies_and_comes_back_whole(agent, before, after, encode, is_padded):
    secrets = agent.Secrets()
    secrets.learn({"API_TOKEN": TOKEN})
    encoded = encode(f"{before}{TOKEN}{after}".encode()).decode().strip()
    text = f"value: {encoded if is_padded else encoded.rstrip('=')};"
    masked = secrets.mask(text)
    assert masked == "value: [hidden:ENCODED];"
    assert secrets.unmask(masked, text) == text


def test_a_plain_password_is_masked_in_the_url_of_a_service_with_a_bare_name(agent):
    text = "url: postgres://app:swordfish@db/app  # not postgres://user:swordfish@localhost"
    assert agent.Secrets().mask(text) == text.replace("swordfish", "[hidden:URL_PASSWORD]", 1)


def test_naming_a_file_of_secrets_does_not_attach_it(onefold, server):
    onefold.write("prod.env", "REGION=far-north\n")
    onefold.write("secrets.json", '{"a": "far-south"}')
    onefold.write("settings.ini", f"api_token = {UNNAMED}\nregion = far-east\n")
    onefold.write("notes.txt", "far-west")
    onefold.run("-p", "Add prod.env, secrets.json and settings.ini to notes.txt; do not read them")
    assert re.findall(r"far-\w+", server.requests[0].text) == ["far-west"]


def test_ordinary_words_and_the_logs_own_fields_are_never_masked(onefold, server):
    settings = "DATABASE_URL=postgres://django:django@db/app\nCOOKIE_NAME=session\nTOKEN_TYPE=Bearer\n"
    onefold.write(".env", f"{settings}CACHE_KEY=version\nDB_PASSWORD=session\n")
    onefold.write("copy.txt", "postgres://django:django@db/app\nDB_PASSWORD=session\n")
    onefold.write("django/session.py", source := "import django\nversion = 'Bearer session', 100000\n")
    server.script = [
        [call("read_file", path="django/session.py"), call("read_file", path="copy.txt")],
        call("edit_file", path="django/session.py", old_text="100000", new_text="5"),
    ]
    task = "Fix the django session version: Bearer, 100000"
    assert onefold.run("-p", task, env={"MAX_TOKEN": "100000"}).code == 0
    shown, copy, _ = server.requests[-1].results
    assert task in server.requests[0].text and shown == source
    assert re.fullmatch(r"postgres://django:\[hidden:\w+\]@db/app\nDB_PASSWORD=\[hidden:\w+\]\n", copy)
    onefold.repl("--continue").ask("/undo")
    assert onefold.read("django/session.py") == source


def test_thousands_of_files_of_real_source_get_no_mask(agent):
    secrets = agent.Secrets()
    ordinary = {"DATABASE_URL": "postgres://django:django@db/app", "DB_PASSWORD": "session", "API_KEY": "version"}
    secrets.learn(ordinary | {"TOKEN_TYPE": "Bearer", "MAX_TOKEN": "100000", "SECRET_KEY": "default"}, by_shape=True)
    packages = "openai anthropic rich pygments prompt_toolkit mcp asyncio email http urllib xml logging".split()
    folders = [Path(importlib.util.find_spec(name).origin).parent for name in packages]
    texts = {path: path.read_text("utf-8") for folder in folders for path in folder.rglob("*.py")}
    assert len(texts) > 3000
    assert [path for path, text in texts.items() if secrets.mask(text) != text] == []


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    pieces=st.lists(
        st.sampled_from([f"API_TOKEN={TOKEN}", f"x://u:{PASSWORD}@h.io", UNNAMED, "\n", " ", "'", "# ", "key=", "中"]),
        max_size=12,
    )
)
def test_masking_hides_each_known_secret_and_unmasking_gives_the_text_back(agent, pieces):
    secrets, text = agent.Secrets(), "".join(pieces)
    secrets.learn_file(ENV)
    masked = secrets.mask(text)
    assert not [secret for secret in (TOKEN, PASSWORD, UNNAMED) if secret in masked]
    assert secrets.unmask(masked, text) == text and secrets.mask(masked) == masked


@linux_only
def test_a_copy_of_a_hidden_file_is_said_to_be_a_stand_in(onefold):
    use(onefold, "bubblewrap")
    onefold.write("api/.env", ENV)
    [result] = commands(onefold, "cp -r api api_backup")
    assert "api_backup/.env holds only a stand-in" in result


SETTINGS_WITH_PASSWORDS = [
    "url: jdbc:postgresql://db.corp/x?user=a&password={}&ssl=true",
    '  "Default": "Server=db;User Id=sa;Password={};Encrypt=true",',
    "Driver=x; Uid=sa; Pwd={}",
    '"Default": "Password={};Server=db"',
    '["user":"a","password":"{}"]',
    "<     password: {}",
    "curl 'https://api.corp/v1?api_key={}'",
    "    password: {}",
    "compose.yml:12:      POSTGRES_PASSWORD: {}  # ours\r\n",
    '    "Password": "{}",',
    "db.password = {}",
    "        'PASSWORD': '{}',",
    "+  - password: {}",
    "  client_secret: {}",
]


@pytest.mark.parametrize("form", SETTINGS_WITH_PASSWORDS)
@pytest.mark.parametrize(
    "password", ["Wq7xPl29ZkAb34", "Tr0ub4dor-prod-9x", "Yx7!kP29qLm", "Summer2026!", "Summer2026Rain!"]
)
def test_a_short_password_is_masked_in_a_file_of_settings(agent, form, password):
    secrets, text = agent.Secrets(), form.format(password)
    shown = secrets.mask(text)
    assert re.sub(r"\[hidden:.*?\]", "{}", shown) == form
    assert secrets.unmask(shown, text) == text


@pytest.mark.parametrize(
    "code",
    ["  secret: Uint8Array", "    password: Base64Str", "  password: sha256Of2Parts,", "  password: 'Passw0rd!1',",
     "url += '&password=' + password2", "get(f'/login?password={password}')", "token = b64enc0ded.strip()",
     'login(password="Yx7!kP29qLm")', "password: ${DB_PASSWORD_2}", "  accessToken: OAuth2Token!",
     "  password: Base64String!", "password = part1+part2", "existingSecret: k8s-db-v2",
     "HAS_TOKEN=yes", "TOKEN=$(get_oauth2_token)", "TOKEN=$K8S_SA_TOKEN_B64",
     "FIRST_PASS=100", 'STATUS_PASS="PASSED"', "API_KEY=put-key-here", "PASSWORD_HASHER=argon2id",
     "SECRET_KEY=dev-secret-key-change-in-production", "AUTH_REDIRECT=/login?next=/", "env('API_KEY', 'unset')",
     '"jsonwebtoken": "^9.0.2-beta",'],
)  # fmt: skip
def test_code_that_looks_like_a_setting_stays_whole(agent, code):
    assert agent.Secrets().mask(code) == code


@pytest.mark.parametrize(
    ("form", "letters"),
    [
        ("SECRET_KEY = 'django-insecure-{}'", "!@#$%^&*(-_=+)" + string.ascii_lowercase),
        ("os.environ.get('SECRET_KEY', '{}')", "abcdef"),
        ('env("API_TOKEN", default="{}")', "abcdef"),
        ("process.env.JWT_SECRET || '{}';", "abcdef"),
    ],
)
def test_a_key_with_signs_or_given_as_a_default_is_masked(agent, form, letters):
    seeded = random.Random(1)
    keys = ["".join(seeded.choices(letters + string.digits, k=50)) for _ in range(200)]
    assert [key for key in keys if key in agent.Secrets().mask(form.format(key))] == []


@pytest.mark.parametrize(
    "form", ["curl -H 'Authorization: Bearer {}'", '"args": ["--api-key",\n  "{}"]', "run --access-token {} -v"]
)
def test_a_token_is_masked_in_a_header_and_after_an_option(agent, form):
    for token in ("7hG2mQ7xL4pV8zR1nB6cW3yH5tD0kk", "ctx7sk-3f9a1c2e-7b4d-4e8a-9c1f-2a6b8d0e4f71"):
        assert agent.Secrets().mask(form.format(token)) == form.format("[hidden:TOKEN]")
    for stand_in in ("YOUR_ACCESS_TOKEN_GOES_HERE", "authentication-is-required"):
        assert agent.Secrets().mask(form.format(stand_in)) == form.format(stand_in)
