"""/again and /back."""

import base64

from editor import Editor
from sandboxes import linux_only, running
from script import Error, bash, write

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def files(onefold):
    return sorted(path.name for path in onefold.work.iterdir())


def test_the_other_model_starts_from_the_same_files_and_words(onefold, server):
    server.script = ["Hello.", write("first.txt"), "First try.", write("second.txt"), "Second try."]
    repl = onefold.repl()
    repl.ask("Hi")
    repl.ask("Make a file")
    assert "Second try." in repl.ask("/again claude-opus-4-6")
    first, second = server.requests[1], server.requests[3]
    assert (second.model, second.text) == ("claude-opus-4-6", first.text)
    assert files(onefold) == ["second.txt"]


def test_back_goes_round_the_tries_also_after_a_restart(onefold, server):
    server.script = [*[write(f"{name}.txt"), f"Try {name}."] for name in "abc"]
    repl = onefold.repl()
    for line in ("Make a file", "/again claude-opus-4-6", "/again"):
        repl.ask(line)
    assert "try of anthropic/claude-sonnet-4-6" in repl.ask("/back")
    assert files(onefold) == ["a.txt"]
    repl.exit()
    repl = onefold.repl("--continue")
    for name in "bca":
        repl.ask("/back")
        assert files(onefold) == [f"{name}.txt"]
    repl.ask("/export ../talk.md")
    repl.ask("Go on")
    for text in (server.requests[-1].text, onefold.read("../talk.md")):
        assert "Try a." in text and "Try b." not in text and "Try c." not in text


def test_the_first_try_survives_a_second_that_fails_or_is_undone(onefold, server):
    server.script = [write("a.txt"), "First try.", Error(402, "No money")]
    repl = onefold.repl()
    for line in ("Make a file", "/again claude-opus-4-6", "/undo", "/back"):
        repl.ask(line)
    assert files(onefold) == ["a.txt"]


def test_a_turn_that_was_carried_on_is_taken_back_whole(onefold, server):
    server.script = [write("a.txt"), Error(402, "No money"), write("b.txt"), "First try.", "Second try."]
    repl = onefold.repl()
    for line in ("Make files", "/retry", "/again claude-opus-4-6"):
        repl.ask(line)
    assert (files(onefold), server.requests[-1].text) == ([], server.requests[0].text)
    repl.ask("/back")
    assert files(onefold) == ["a.txt", "b.txt"]


def test_the_persons_later_work_is_left_alone(onefold, server):
    server.script = [bash("echo model > a.txt"), "First try."]
    repl = onefold.repl("--no-sandbox")
    repl.ask("Make a file")
    onefold.write("a.txt", "mine")
    assert "Left alone: a.txt" in repl.ask("/again claude-opus-4-6")
    assert onefold.read("a.txt") == "mine"


def test_nothing_is_taken_back_for_a_model_that_cannot_be_used(onefold, server):
    repl = onefold.repl()
    assert "no turn yet" in repl.ask("/again x")
    server.script = [write("a.txt"), "Done."]
    repl.ask("Make a file")
    assert "Give one model's id" in repl.ask("/again but better")
    assert "replaced no other" in repl.ask("/back")
    assert files(onefold) == ["a.txt"]


def test_a_file_from_outside_is_attached_again(onefold, server):
    onefold.write(onefold.outside / "shot.png", base64.b64decode(PIXEL))
    repl = onefold.repl()
    repl.ask(f"See @{onefold.outside}/shot.png now")
    repl.ask("/again claude-opus-4-6")
    assert [len(request.of_kind("image")) for request in server.requests] == [1, 1]


def test_in_an_editor_the_image_goes_again_too(onefold, server):
    session = Editor(onefold).new_session()
    session.prompt("What is this?", {"type": "image", "data": PIXEL, "mimeType": "image/png"})
    assert session.prompt("/again claude-opus-4-6") == "end_turn"
    assert [len(request.of_kind("image")) for request in server.requests] == [1, 1]
    assert server.requests[1].model == "claude-opus-4-6"


@linux_only
def test_the_first_tries_jobs_are_stopped_and_earlier_ones_stay(onefold, server):
    server.script = [bash("sleep 1001 &"), "Serving.", bash("sleep 1002 &"), "One."]
    repl = onefold.repl()
    repl.ask("Serve")
    repl.ask("Go")
    assert "Stopped job 2" in repl.ask("/again claude-opus-4-6")
    assert "sleep 1001" in running(onefold) and "sleep 1002" not in running(onefold)


def test_nothing_is_taken_back_for_a_model_without_a_price_under_a_limit(onefold, server):
    server.script = [write("a.txt"), "Done."]
    repl = onefold.repl("--max-cost", "1")
    repl.ask("Make a file")
    assert "needs a price" in repl.ask("/again unpriced")
    assert files(onefold) == ["a.txt"]
    for line in ("/undo", "/back"):
        repl.ask(line)
    assert files(onefold) == ["a.txt"]
