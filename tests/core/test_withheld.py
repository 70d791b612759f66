"""Commands get a project's plain settings unasked, and a secret once the person allows it."""

import io
from xml.etree import ElementTree

import pytest
from dotenv import dotenv_values
from sandboxes import answer, commands, each_shell, each_user, flags_for, linux_only, use
from script import bash, read

pytestmark = linux_only
SECRET, OTHER = "Zq81vXk2pL0wT7mB", "Hn47cRd9sYe3Ja6U"
PLAIN = {"PORT": "3000", "TITLE": "中文的标题和说明 # kept", "LINES": "one\ntwo", "API_URL": "https://api.test/v1"}
ENV_FILE = f"""PORT=3000
# 这是本地开发环境的配置文件
export API_TOKEN='{SECRET}' # ours
export TITLE="中文的标题和说明 # kept"
# OLD_TOKEN={OTHER}
SIGNING_KEY="{SECRET[::-1]}
{OTHER[::-1]}"
LINES="one
two"

DATABASE_URL=postgres://app:{OTHER}@db.test/app
API_URL=https://api.test/v1 # public
"""
MIRRORS = {
    ".npmrc": f"registry=https://mirror.test/npm/\n//mirror.test/npm/:_authToken={SECRET}\n"
    f"@corp:registry=https://ann:{OTHER}@mirror.test/corp/\n_auth = {OTHER[::-1]}\n",
    ".m2/settings.xml": f"""<?xml version="1.0" encoding="UTF-8"?>
<settings>
  <!-- <password>{OTHER}</password> -->
  <servers><server><id>corp</id><password>{SECRET}</password></server></servers>
  <proxies><proxy><host>proxy.test</host><password>{OTHER[::-1]}</password></proxy></proxies>
  <mirrors><mirror><id>corp</id><url>https://mirror.test/maven</url></mirror></mirrors>
</settings>
""",
    ".gradle/gradle.properties": f"repoUrl=https://mirror.test/gradle\nrepoPassword={SECRET}\n"
    f"signing.password={OTHER}\norg.gradle.jvmargs=-Xmx2g\n",
}


def has_secret(text):
    return any(secret in text for secret in (SECRET, OTHER, SECRET[::-1], OTHER[::-1]))


def assert_masked(onefold, server):
    logs = list(onefold.data.rglob("*.jsonl"))
    assert logs and not any(has_secret(log.read_text()) for log in logs)
    assert not any(has_secret(request.raw.decode()) for request in server.requests)


@each_user
def test_env_files_are_readable_without_their_secrets(onefold, server, user):
    use(onefold, "bubblewrap")
    files = {
        ".env": ENV_FILE.encode(),
        ".env.bom": ENV_FILE.encode("utf-8-sig"),
        ".env.crlf": ENV_FILE.replace("\n", "\r\n").encode(),
        "app/.env.gbk": ENV_FILE.encode("gbk"),
    }
    for name, data in files.items():
        onefold.write(name, data)
    copies = [bash(f"cat {name} >seen{number}") for number, name in enumerate(files)]
    exported, *results = onefold.results(bash("env"), *map(read, files), *copies, user=user)
    assert "API_URL" not in exported and "PORT=3000" not in exported
    for number, name in enumerate(files):
        seen = onefold.read(f"seen{number}")
        assert dotenv_values(stream=io.StringIO(seen)) == PLAIN and not has_secret(seen), name
        assert "PORT=3000" in results[number] and PLAIN["TITLE"] in results[number], name
        assert (onefold.work / name).read_bytes() == files[name]
    assert_masked(onefold, server)


@pytest.mark.parametrize("name", MIRRORS)
def test_mirror_settings_keep_the_mirror_and_lose_credentials(onefold, server, name):
    use(onefold, "bubblewrap")
    onefold.write(onefold.home / name, MIRRORS[name])
    _, shown = onefold.results(bash(f"cat ~/{name} >seen"), read(f"~/{name}"))
    seen = onefold.read("seen")
    assert "https://mirror.test/" in seen and "https://mirror.test/" in shown
    if name.endswith(".xml"):
        assert ElementTree.fromstring(seen).findtext("mirrors/mirror/id") == "corp"
    assert not has_secret(seen)
    assert_masked(onefold, server)


@pytest.mark.parametrize("sandbox", ["bubblewrap", "none"])
def test_an_allowed_file_arrives_whole_and_stays_masked(onefold, server, sandbox):
    use(onefold, sandbox)
    for name, text in MIRRORS.items():
        onefold.write(onefold.home / name, text)
    args = [*flags_for(sandbox), *(f"--allow-env=~/{name}" for name in MIRRORS)]
    commands(onefold, *(f"tee -a seen <~/{name}" for name in MIRRORS), args=args)
    assert onefold.read("seen") == "".join(MIRRORS.values())
    assert_masked(onefold, server)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".gradle/gradle.properties", f"repoPassword: {SECRET}\n"),
        (".m2/settings.xml", f"<settings><proxy><password><![CDATA[{SECRET}]]></password></proxy></settings>"),
    ],
    ids=["colon", "cdata"],
)
def test_other_ways_to_write_a_credential(onefold, server, name, text):
    use(onefold, "bubblewrap")
    onefold.write(onefold.home / name, text)
    commands(onefold, f"cat ~/{name} >seen")
    assert not has_secret(onefold.read("seen"))
    commands(onefold, f"cat ~/{name}", args=["--allow-env", f"~/{name}"])
    assert_masked(onefold, server)


@each_shell
def test_allow_env_delivers_only_what_it_names(onefold, server, sandbox):
    use(onefold, sandbox)
    onefold.write(".env", f"DB_PASSWORD={OTHER}\nMAIL_PASSWORD={OTHER[::-1]}\n")
    env = {"GH_TOKEN": SECRET, "NPM_TOKEN": SECRET[::-1]}
    args = [*flags_for(sandbox), "--allow-env", "GH_TOKEN", "--allow-env", "DB_PASSWORD"]
    line = "echo $GH_TOKEN $DB_PASSWORD $NPM_TOKEN $MAIL_PASSWORD | tee seen"
    [result] = commands(onefold, line, args=args, env=env)
    assert onefold.read("seen").split() == [SECRET, OTHER]
    assert result.startswith("[hidden:GH_TOKEN] [hidden:DB_PASSWORD]")
    assert_masked(onefold, server)


@pytest.mark.parametrize("sandbox", ["bubblewrap", "none"])
def test_ask_for_delivers_into_the_running_shell(onefold, server, sandbox):
    use(onefold, sandbox)
    onefold.write(".env", f"PORT=1\nDB_PASSWORD={OTHER}\n")
    onefold.write(onefold.home / ".npmrc", MIRRORS[".npmrc"])
    server.script = [
        bash("sleep 900 & echo $! >job"),
        bash("echo $GH_TOKEN >refused", ask_for="GH_TOKEN"),
        bash("echo $GH_TOKEN $DB_PASSWORD | tee variables", ask_for="$GH_TOKEN, DB_PASSWORD"),
        bash("cat .env ~/.npmrc | tee files", ask_for="~/.npmrc"),
        bash("kill -0 $(<job) && echo alive $GH_TOKEN", ask_for="GH_TOKEN"),
    ]
    repl = onefold.repl(*flags_for(sandbox), env={"GH_TOKEN": SECRET})
    repl.submit("Go")
    for name, reply in [("GH_TOKEN", "n"), ("GH_TOKEN", "y"), ("DB_PASSWORD", "y"), ("~/.npmrc", "y")]:
        assert f"Allow commands to use a secret?\n  │ {name}\n" in answer(repl, reply)
    repl.wait_for_prompt()
    assert not (onefold.work / "refused").exists()
    assert onefold.read("variables").split() == [SECRET, OTHER]
    assert onefold.read("files") == onefold.read(".env") + MIRRORS[".npmrc"]
    assert server.requests[-1].results[-1] == "alive [hidden:GH_TOKEN]"
    assert_masked(onefold, server)


def test_ask_for_without_a_terminal_names_the_flag_or_the_mistake(onefold):
    use(onefold, "bubblewrap")
    steps = [bash("touch ran", ask_for=name) for name in ("GH_TOKEN", "NO_SUCH_TOKEN", "host.test")]
    refused, missing, host = onefold.results(*steps, env={"GH_TOKEN": SECRET})
    assert "--allow-env GH_TOKEN" in refused and "Ask the user to set it" in missing
    assert "A host needs no asking for" in host and not (onefold.work / "ran").exists()


def test_a_result_names_a_secret_only_when_it_may_be_the_cause(onefold):
    use(onefold, "bubblewrap")
    onefold.write(".env", f"PORT=1\nDB_PASSWORD={OTHER}\n")
    onefold.write("app.py", "import os\nos.environ['GH_TOKEN']\n")
    onefold.write(onefold.home / ".npmrc", MIRRORS[".npmrc"])
    expected = {
        "echo fine": None,
        "echo 401 tests passed": None,
        "python app.py": "GH_TOKEN",
        'echo "$DB_PASSWORD"': "DB_PASSWORD",
        "exit 1": "DB_PASSWORD",
        "exit 2": None,
        "echo npm error E401; exit 1": "DB_PASSWORD, GH_TOKEN, ~/.npmrc",
    }
    results = commands(onefold, *expected, env={"GH_TOKEN": SECRET})
    named = [result.partition("were withheld: ")[2].partition(". If")[0] or None for result in results]
    assert dict(zip(expected, named, strict=True)) == expected


def test_showing_code_that_mentions_a_secret_brings_no_note(onefold):
    use(onefold, "bubblewrap")
    onefold.write("app.py", "os.environ['GH_TOKEN']\n")
    results = commands(onefold, "cat app.py", "grep -r GH_TOKEN .", env={"GH_TOKEN": SECRET})
    assert not [result for result in results if "withheld" in result]


def test_what_a_build_would_give_to_browsers_arrives_and_stays_masked(onefold, server):
    use(onefold, "bubblewrap")
    onefold.write(".env", f"VITE_ANON_KEY={SECRET}\nVITE_ADMIN_PASSWORD={SECRET[::-1]}\n")
    commands(onefold, "cat .env; (cat .env; echo $NEXT_PUBLIC_API_KEY) > bundle", env={"NEXT_PUBLIC_API_KEY": OTHER})
    assert [secret in onefold.read("bundle") for secret in (SECRET, OTHER, SECRET[::-1])] == [True, True, False]
    assert_masked(onefold, server)


def test_the_projects_secrets_are_named_after_each_programs_first_failure(onefold):
    use(onefold, "bubblewrap")
    onefold.write(".env", f"DB_PASSWORD={OTHER}\n")
    results = commands(onefold, "grep -q nothing /dev/null", "false", "python -c 1/0", "cd . && python -c 2/0")
    assert ["withheld" in result for result in results] == [False, True, True, False]
