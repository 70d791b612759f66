#!/bin/sh
# Install the agents of the benchmarks, each in its own folder under $PEERS (default ~/.cache/onefold-peers).
# usage: bench/race/install.sh [NAME...]     With no names, all of them. Needs micromamba, Python 3.15 and Node.js 26.
# The name onefold installs this checkout: repeat it after each change to agent.py.
set -eu
PEERS=${PEERS:-$HOME/.cache/onefold-peers}
PYTHON=${PYTHON:-python3.15}
CHECKOUT=$(cd "$(dirname "$0")/../.." && pwd)
mkdir -p "$PEERS"

# A copy of this machine's own Node.js, beside the search programs that the peers would otherwise download.
install_node() {
    node --version | grep -q '^v26\.' || { echo "The peers run on Node.js 26, not $(node --version)." >&2 && exit 2; }
    [ -d "$PEERS/node" ] || micromamba create -q -y -p "$PEERS/node" -c conda-forge ripgrep fd-find
    rm -f "$PEERS/node/bin/node"
    cp "$(node --print process.execPath)" "$PEERS/node/bin/node"
}

node_peer() {
    npm install --prefix "$PEERS/$1" --no-audit --no-fund "$2"
}

python_peer() {
    folder="$PEERS/$1" && shift
    "$PYTHON" -m venv --clear --without-pip "$folder"
    "$PEERS/tools/bin/uv" pip install -q --compile-bytecode --python "$folder/bin/python" "$@"
}

[ $# -gt 0 ] || set -- tools node pi claude codex mini sdk onefold
for name; do
    case $name in
    tools)
        "$PYTHON" -m venv --clear "$PEERS/tools"
        "$PEERS/tools/bin/pip" install -q uv pexpect==4.9.0 pyte==0.8.2 ;;
    node) install_node ;;
    pi) node_peer pi @earendil-works/pi-coding-agent@1.12.0 ;;
    claude) node_peer claude @anthropic-ai/claude-code@2.1.361 ;;
    codex) node_peer codex @openai/codex@0.183.0 ;;
    mini) python_peer mini mini-swe-agent==3.1.0 ;;
    sdk) python_peer sdk anthropic==2.25.0 langfuse==5.4.0 python-dotenv ;;
    onefold) python_peer onefold --reinstall-package onefold "$CHECKOUT" ;;
    *) echo "unknown name: $name" >&2 && exit 2 ;;
    esac
    echo "installed $name"
done
