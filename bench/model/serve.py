"""Serve the test model on loopback, on both wires, and print its address once it is ready.

~/.cache/onefold-model/venv/bin/python bench/model/serve.py ~/.cache/onefold-model/model.gguf
"""

import argparse
import threading
from pathlib import Path

import xllamacpp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the model.gguf that build.sh made")
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--own-template", action="store_true", help="for another model than SmolLM3")
    args = parser.parse_args()

    params = xllamacpp.CommonParams()
    params.model.path, params.hostnames, params.port = args.model, ["127.0.0.1"], args.port
    params.n_ctx, params.n_parallel, params.use_jinja = 8192, 1, True
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = args.threads
    params.sampling.temp = 0.5  # for the live tests; the benchmark asks for 0
    params.n_predict = 400  # it sometimes never ends a reply
    if not args.own_template:  # with SmolLM3's own, its tool calls arrive as plain text
        params.chat_template = Path(__file__).with_name("template.jinja").read_text()
    server = xllamacpp.Server(params)
    print(server.listening_address, flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    main()
