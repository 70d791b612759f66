"""Passwords in settings files that no shape gives away."""

import re

import pytest
from sandboxes import linux_only
from script import bash, call, edit

FILES = {
    "config/database.yml": "db:\n  user: app\n  password: sunshine  # live\n",
    "src/application-test.properties": "spring.datasource.password=moonlight\r\n",
    "appsettings.json": '{"Db": {"Password": "Admin@123", "Port": 1}}\n',
    "app.toml": "[mail]\nsmtp_pass = 'root123456'\n",
    "config/blockchain.yml": "jwt.secret: topgun\nmail: ${MAIL_PW:rainbow}\n",
    "web.config.json": '{"Db": "Server=db;Password=twilight;",\n"Pwd": "daybreak"}\n',
    "redis.conf": "requirepass k9Tz4wQ2\n",
    "php.ini": "; 数据库\ndb-passwd = 880123\n",
}
PASSWORDS = ("sunshine", "moonlight", "Admin@123", "root123456", "880123")
PASSWORDS += ("topgun", "rainbow", "twilight", "daybreak", "k9Tz4wQ2")


@pytest.fixture(params=["utf-8", "utf-8-sig", "gbk"])
def project(onefold, request):
    for name, text in FILES.items():
        onefold.write(name, text.encode(request.param))


def shown(server):
    return [password for password in PASSWORDS if password.encode() in server.requests[-1].raw]


def test_reading_shows_none(onefold, server, project):
    results = onefold.results(*(call("read_file", path=name) for name in FILES))
    assert not shown(server)
    assert results[0] == "db:\n  user: app\n  password: [hidden:password]  # live\n"


@linux_only
@pytest.mark.parametrize(
    "command", ["grep -rniah 'pass\\|pw\\|secret' .", "grep -rnia -C9 'db\\|mail\\|spring\\|require' .", "git show"]
)
def test_a_command_shows_none(onefold, server, project, command):
    onefold.commit_all()
    [result] = onefold.results(bash(command))
    assert not shown(server) and result.count("[hidden:") >= len(FILES)


@linux_only
def test_nor_does_your_own_command_or_the_check(onefold, server):
    onefold.write("a.yml", "password: sunshine\n")
    server.script = [bash("echo 'password: moon''light' > b.yml"), "Done.", "No."]
    repl = onefold.repl("--check", "cat b.*; false")
    repl.ask("!cat a.*")
    repl.ask("Go")
    assert not shown(server) and server.requests[-1].raw.count(b"password: [hidden:") == 2


@linux_only
def test_nor_does_a_diff_that_takes_one_out(onefold, server):
    onefold.write("a.yml", "password: sunshine\n")
    onefold.commit_all()
    onefold.write("a.yml", "password: ${PASSWORD}\n")
    [result] = onefold.results(bash("git diff"))
    assert "-password: [hidden:password]\n+password: ${PASSWORD}" in result


@pytest.mark.parametrize(
    "line",
    ['password: "correct horse battery"', "password: 阳光2024abc", "password: yourdogRex", "secret: k3f9-x7q2-m1z8"],
)
def test_phrases_chinese_and_random_parts_count(onefold, line):
    onefold.write("a.yml", line)
    [result] = onefold.results(call("read_file", path="a.yml"))
    assert re.fullmatch(r'\w+: "?\[hidden:\w+\]"?', result)


def test_a_longer_word_is_not_taken_for_one(onefold):
    onefold.write("a.yml", "password: sunny\n")
    onefold.write("a.js", "password: sunnyside()")
    assert onefold.results(call("read_file", path="a.yml"), call("read_file", path="a.js"))[1].endswith("sunnyside()")


def test_an_attachment_shows_none(onefold, server, project):
    onefold.run("-p", "See @config/database.yml and app.toml")
    assert not shown(server) and b"user: app" in server.requests[-1].raw


@linux_only
def test_a_file_beside_the_project_counts_when_a_command_names_it(onefold, server):
    onefold.write(onefold.base / "other/db.yml", FILES["config/database.yml"])
    [result] = onefold.results(bash("cat ../other/*.yml"))
    assert "password: [hidden:password]" in result


def test_an_edit_keeps_the_real_one(onefold, server):
    onefold.write("db.yml", "user: app\npassword: sunshine\n")
    onefold.results(edit("db.yml", "app\npassword: [hidden:password]", "web\npassword: [hidden:password]"))
    assert (onefold.work / "db.yml").read_text() == "user: web\npassword: sunshine\n"


@linux_only
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("model.py", "password: SecretBytes\npassword: hashed"),
        ("compose.yml", "user: shop\npassword: shop\ndb_password: postgres\npass: ${PASS}\nbypass: always"),
        ("values.yaml", "existingSecret: db-login\nimagePullSecret: regcred\npassword: change_me\npassword: !vault |"),
        ("all.yml", "nginx_proxy_pass: http://localhost:3000\nupdate_password: always\npassword: user_pwd_hash"),
        ("setup.cfg", "set-password = myapp.cli:main\nrpassword = 7.3.1\nsecret = __SIGNING_VALUE__"),
        ("labels.yml", 'password: "Mot de passe"\nnew_password: 请输入密码\nsecret: k8s-login-v2'),
        ("locales/de.yml", "password: Kennwort"),
        ("tests/users.yml", "password: sunshine"),
        ("config.example.yml", "password: sunshine"),
    ],
)
def test_what_is_no_secret_is_left_whole(onefold, name, text):
    onefold.write(name, text)
    assert onefold.results(bash(f"cat {name}"), call("read_file", path=name)) == [text, text]
