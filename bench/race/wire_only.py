"""A floor for Onefold's figures: its model adapter, the vendor's SDK and bash, with nothing else.

There is no sandbox, undo, mask, log, trace, price or plug-in. It takes one task, as its last argument.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import agent

PARAMETERS = {"type": "object", "properties": {"command": {"type": "string"}}}
BASH = {"name": "bash", "description": "Run a shell command.", "parameters": PARAMETERS}


def main():
    environment = agent.prepare_process()
    source = agent.Source("the environment", environment, "environment")
    settings = agent.Settings(argparse.Namespace(), Path(), Path(), Path(), (source,), environment)
    model = agent.Model(settings, settings.model_id)
    model.known_window = agent.MILLION
    ask = agent.Ask("You are a coding agent.", [BASH], [agent.UserMessage(sys.argv[-1])])
    while (reply := agent.stream_reply(model, model.body(ask), set(), 60, lambda _: None)).calls:
        ask.messages.append(reply)
        for call in reply.calls:
            done = subprocess.run(["bash", "-c", call.arguments["command"]], capture_output=True, text=True)
            ask.messages.append(agent.ToolResult(call.id, call.name, done.stdout))


if __name__ == "__main__":
    main()
