#!/usr/bin/env bash
# Runs as root in a task's environment, beside the sources and uv. It leaves the task's own Python and PATH alone.
set -euo pipefail
umask 022

export UV_CACHE_DIR="$PWD/cache"
export UV_PYTHON_INSTALL_DIR="$PWD/python" # not in root's home, which the task's user may be unable to read

uv/bin/uv venv --quiet --python 3.15 venv
uv/bin/uv pip install --quiet --python venv/bin/python --only-binary :all: --no-binary onefold .
rm -rf cache uv
chmod -R a+rX .
venv/bin/python -I venv/bin/onefold --version
