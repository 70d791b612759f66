"""The task that needs a file and the web: did our sales keep up with the industry?"""

import re

from loopback import Http
from script import Reply, call

TASK = (
    "Read ./agent_files/sales.txt, look up the industry's growth for 2024 online, "
    "and write a report on whether we kept up."
)
REASONS = ["First our own figures.", "Now the industry's growth.", "Both are known, so the report is next."]


def report_from(request):
    """Made only of what the tools returned."""
    before, after = map(int, re.findall(r"revenue (\d+)", request.results[0]))
    industry = re.search(r"grew (\d+)%", request.results[1])[1]
    content = f"We grew {100 * (after - before) // before}%, and the industry {industry}%.\n"
    return Reply(REASONS[2], [call("write_file", path="report.md", content=content)])


def set_the_scene(onefold, server, site):
    onefold.write("agent_files/sales.txt", "2023: revenue 400\n2024: revenue 448\n")
    hit = {"title": "Market review", "url": "http://news.test/2024", "content": "The industry grew 9% in 2024."}
    search = site({"/search": Http(200, {"results": [hit]})})
    onefold.env["SEARXNG_URL"] = search.url
    server.script = [
        Reply(REASONS[0], [call("read_file", path="./agent_files/sales.txt")]),
        Reply(REASONS[1], [call("web_search", query="industry growth 2024")]),
        report_from,
        "We kept up; see report.md.",
    ]
    return search


def test_the_report_uses_both_the_file_and_the_search(onefold, server, site, wire):
    search = set_the_scene(onefold, server, site)
    run = onefold.run("-p", TASK)
    assert (run.code, run.stdout) == (0, "We kept up; see report.md.\n")
    assert onefold.read("report.md") == "We grew 12%, and the industry 9%.\n"
    assert [request.query["q"] for request in search.log] == ["industry growth 2024"]
    assert "reason before each action" in server.requests[0].system
    assert all(reason in run.stderr for reason in REASONS)


def test_the_terminal_shows_thought_action_and_observation_in_order(onefold, server, site):
    set_the_scene(onefold, server, site)
    shown = onefold.repl(columns=160).ask(TASK)
    steps = [REASONS[0], "read_file", "2 lines", REASONS[1], "web_search", "grew 9%", REASONS[2], "write_file"]
    assert re.search(".*".join(map(re.escape, [*steps, "We grew 12%", "We kept up"])), shown, re.DOTALL)
