#!/bin/sh
# Build the 3B test model if it is missing, then run the tests that need a real model. They take 5 to 15 minutes.
# usage: live.sh [PYTEST ARGUMENTS]     Needs micromamba, which also brings Ollama.
set -eu
cd "$(dirname "$0")/.."
folder=${ONEFOLD_MODEL:-$HOME/.cache/onefold-model}
sh bench/model/build.sh "$folder"
[ -x "$folder/ollama/bin/ollama" ] || micromamba create -q -y -p "$folder/ollama" -c conda-forge 'ollama=*=cpu*'
ONEFOLD_TEST_LIVE=$folder exec python3 bootstrap.py --test -n 0 tests/plugins/test_live.py "$@"
