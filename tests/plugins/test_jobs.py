"""The person and the model can each see and stop what commands leave running."""

import re

import pytest
from loopback import wait_until
from sandboxes import answer, each_shell, each_user, failed, flags_for, linux_only, running, use
from script import bash

pytestmark = linux_only
READY = "until [ -e ready ]; do sleep 0.01; done"


def sleepers(onefold):
    return sorted(line for line in running(onefold) if re.fullmatch(r"sleep \d{3}", line))


def as_the_note_says(request):
    note = re.search(r'To stop it(?:, with access="(\w+)")?: (kill .*)\]', request.results[-1])
    return bash(note[2], access=note[1] or "sandbox")


@each_shell
@each_user
def test_jobs_lists_them_and_stops_a_whole_tree(onefold, server, sandbox, user):
    use(onefold, sandbox)
    onefold.write("tree.sh", "trap 'sleep 903 & wait' TERM; setsid sleep 901 & sleep 902 & touch ready; wait")
    server.script = [bash(f"bash tree.sh & {READY}"), bash("sleep 900 &"), bash("true")]
    repl = onefold.repl(*flags_for(sandbox), user=user)
    assert "No job is running." in repl.ask("/jobs")
    repl.ask("Go")
    assert [result.count("A job goes on") for result in server.requests[-1].results] == [1, 1, 0]
    assert re.search(r"1  bash tree.sh\n +2  sleep 900\n", repl.ask("/jobs"))
    assert "Stopped job 1." in repl.ask("/jobs stop 1")
    assert sleepers(onefold) == ["sleep 900"]
    listed = repl.ask("/jobs")
    assert "2  sleep 900" in listed and "tree.sh" not in listed


@each_shell
def test_the_model_stops_a_job_as_the_note_says(onefold, server, sandbox):
    use(onefold, sandbox)
    tree = f"(sleep 901 & setsid sh -c 'touch ready; exec sleep 902' & wait) & {READY}"
    server.script = [bash("sleep 900 &"), bash(tree), as_the_note_says]
    onefold.repl(*flags_for(sandbox)).ask("Go")
    assert not failed(server.requests[-1].results[-1])
    assert wait_until(lambda: sleepers(onefold) == ["sleep 900"])


@pytest.mark.parametrize(("access", "questions"), [("network", 1), ("outside", 2)])
def test_the_note_names_the_access_that_can_see_the_job(onefold, server, access, questions):
    use(onefold, "bubblewrap")
    server.script = [bash("sleep 900 &", access=access), as_the_note_says]
    repl = onefold.repl()
    repl.submit("Go")
    for _ in range(questions):
        answer(repl, "y")
    repl.wait_for_prompt()
    started, stopped = server.requests[-1].results
    assert f'access="{access}"' in started and not failed(stopped)
    assert wait_until(lambda: not sleepers(onefold))


def test_the_list_has_ports_and_bad_input_stops_nothing(onefold, server):
    use(onefold, "bubblewrap")
    code = "import socket, time; s = socket.create_server(('', 0)); print(s.getsockname()[1], flush=True)\n"
    onefold.write("serve.py", code + "open('ready', 'w'); time.sleep(900)")
    server.script = [bash(f"python -I -S serve.py >port & {READY}")]
    repl = onefold.repl()
    repl.ask("Go")
    for words in ("1", "stop", "stop one", "stop -1", "stop 1 2", "stop 2"):
        assert "/jobs stop N stops one" in repl.ask(f"/jobs {words}")
    assert f"1  python -I -S serve.py  http://localhost:{onefold.read('port')}" in repl.ask("/jobs")
