"""Any model can follow any other, whatever the conversation holds."""

import itertools
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from harness import KEY
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from script import Call, Reply, Usage, bash, call
from streams import stream
from strictness import refusal
from terminal import CTRL_C

PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)
IMAGE = "data:image/png;base64,AAAA"
MODELS = [
    *("anthropic/claude-sonnet-5-6", "anthropic/claude-haiku-4-5", "relay/claude-sonnet-5-6", "minimax/MiniMax-M3"),
    *("openai/gpt-6.2-sol", "openai/gpt-5.5", "openai/gpt-4o-mini", "openai/gpt-3.5-turbo", "gemini/gemini-4-neon"),
    *("deepseek/deepseek-flash", "kimi/kimi-k3", "glm/glm-5.4", "openrouter/anthropic/claude-sonnet-4.6"),
    "kimi/kimi-k2.7-code",
]
VALUES = {f"{name.partition('/')[0].upper()}_API_KEY": KEY for name in MODELS}
VALUES |= {"RELAY_BASE_URL": "https://relay.invalid", "RELAY_WIRE": "messages"}

texts = st.sampled_from(["", " \n", "Some words.", "中文", "long " * 400])
calls = st.builds(
    Call,
    st.sampled_from(["bash", "odd.name", ""]),
    st.sampled_from([{"command": "ls"}, {}, '{"command": "cu', "[1]", ""]),
    st.sampled_from([None, None, "", "bash:0", "same", "x" * 80]),
)
replies = st.builds(
    Reply,
    texts,
    st.lists(calls, max_size=3),
    thinking=st.sampled_from([None, "", "Let me think."]),
    stop=st.sampled_from([None, None, "length", "refusal"]),
    usage=st.sampled_from([None, Usage(100)]),
)
steps = st.tuples(
    replies, st.sampled_from(["", "", "", "image", "compact", "interrupt in a reply", "interrupt in a call", "kill"])
)
turns = st.tuples(
    st.sampled_from(MODELS),
    st.sampled_from(["", "high"]),
    st.sampled_from(["A task.", "A task with an image.", ""]),
    st.lists(steps, min_size=1, max_size=3),
    st.sampled_from(["", "", "", "undo", "undo and redo", "compact"]),
)


class Play:
    """The real wires and conversation, with each request judged by the strict checks instead of being sent."""

    def __init__(self, agent):
        folder, source = Path("nowhere"), agent.Source("test", VALUES, "environment")
        self.agent, self.settings = agent, agent.Settings(None, folder, folder, folder, (source,), {})
        self.conversation, self.log, self.numbers = agent.Conversation(), [], itertools.count()
        self.models = {}
        self.tools = [{"name": "bash", "description": "Run", "parameters": {"type": "object"}}]
        self.emit(agent.Started(1, "id", "work", "The system prompt.", self.tools))

    def emit(self, event):
        self.conversation.apply(event)
        self.log.append(json.dumps(self.agent.to_json(event)))

    def ask(self, name, effort, scripted):
        conversation = self.conversation
        fresh = self.agent.Model(self.settings, name)
        model = self.models.setdefault(name, fresh)
        fresh.known_window = model.known_window
        ask = self.agent.Ask("The system prompt.", self.tools, conversation.messages)
        body = model.body(ask, conversation.tokens, effort)
        assert body == fresh.body(ask, conversation.tokens, effort)  # whatever it has kept of earlier requests
        assert refusal(model.wire, body, model.provider.base_url) is None
        if name.startswith("openai/") and model.wire == "chat":  # these have no thinking to send
            scripted = replace(scripted, thinking=None)
        opening, closing = stream(model.wire, scripted, body, next(self.numbers), model.provider.base_url)
        data = b"".join(opening + closing)
        events = [json.loads(line[6:]) for line in data.split(b"\n") if line.startswith(b"data: {")]
        model.endpoint = SimpleNamespace(stream=lambda path, body: iter(events))
        return self.agent.stream_reply(model, body, set(conversation.used_ids), 60, lambda event: None)

    def compact(self):
        if event := self.agent.compaction(self.conversation, 2000, lambda transcript, tokens: ""):
            self.emit(event)

    def turn(self, name, effort, task, steps, afterwards):
        agent, conversation = self.agent, self.conversation
        self.emit(agent.TurnStarted(name, task))
        if task or not conversation.messages or isinstance(conversation.messages[-1], agent.Reply):
            self.emit(agent.UserMessage(task or "Carry on.", bool(task), IMAGE * ("image" in task)))
        for scripted, twist in steps:
            reply = self.ask(name, effort, scripted)
            cut = twist == "interrupt in a reply"
            self.emit(reply := agent.Reply(name, reply.text, stop="interrupted") if cut else reply)
            for made in reply.calls[: 1 if twist in ("kill", "interrupt in a call") else None]:
                self.emit(agent.ToolResult(made.id, made.name, "A result.", image=IMAGE * (twist == "image")))
            if twist == "kill":
                self.conversation = agent.Conversation()
                for line in self.log:
                    self.conversation.apply(agent.from_json(json.loads(line)))
                assert self.conversation == conversation
            if twist == "kill" or "interrupt" in twist or not reply.calls:
                break
            if twist == "compact":
                self.compact()
        self.emit(agent.TurnEnded("done"))
        for redo in [False, True][: afterwards.count("do")]:
            self.emit(agent.Undone([], [], redo))
        if afterwards == "compact":
            self.compact()


@settings(max_examples=200, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(history=st.lists(turns, min_size=2, max_size=6))
def test_every_model_accepts_any_history_that_the_others_made(agent, history):
    play = Play(agent)
    for turn in [*history, *((name, "", "One more.", [(Reply("Yes.", usage=None), "")], "") for name, *_ in history)]:
        play.turn(*turn)


@settings(max_examples=100, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(name=st.sampled_from(MODELS), history=st.lists(turns, min_size=4, max_size=8))
def test_one_model_accepts_any_long_history_of_its_own(agent, name, history):
    play = Play(agent)
    for _, *rest in history:
        play.turn(name, *rest)


def test_one_conversation_goes_from_each_wire_to_each_other(onefold, serve):
    models = {"messages": "claude-sonnet-5-6", "chat": "kimi-k3", "responses": "gpt-6.2-sol"}
    servers = {api: serve() for api in models}
    for api, other in servers.items():
        prefix = api.upper()
        onefold.env |= {f"{prefix}_BASE_URL": f"{other.url}/v1", f"{prefix}_API_KEY": KEY, f"{prefix}_WIRE": api}
    onefold.copy_program(alone=True)  # the documents plug-in would not send it
    onefold.write("picture.png", PNG)
    repl = onefold.repl()
    order = ["messages", "chat", "responses", "messages", "responses", "chat", "messages"]
    for number, api in enumerate(order):
        both = [bash(f"echo step{number}"), call("read_file", path="picture.png")]
        servers[api].script = [Reply(calls=both, thinking=f"thought on {api}"), f"Answer {number}."]
        repl.ask(f"/model {api}/{models[api]}")
        assert f"Answer {number}." in repl.ask(f"Task {number}")
        request = servers[api].requests[-1]
        assert request.results[::2] == [f"step{earlier}" for earlier in range(number + 1)]
        thoughts = [part.text for part in request.of_kind("thinking") if part.text.strip()]
        assert thoughts == [f"thought on {api}"] * order[: number + 1].count(api)
        assert len(request.of_kind("image")) == number + 1


def test_ctrl_c_in_the_second_of_three_calls_gives_each_one_result(onefold, server, wire):
    server.script = [[bash("echo first"), bash("echo sta''rted; sleep 300"), bash("touch third")]]
    repl = onefold.repl()
    repl.submit("Run three")
    repl.wait_for("started")
    repl.send(CTRL_C)
    repl.wait_for_prompt()
    assert "Done." in repl.ask("Something else")
    first, second, third = server.requests[-1].results
    assert first == "first" and "Interrupted" in second and "Not run" in third
    assert not (onefold.work / "third").exists()
