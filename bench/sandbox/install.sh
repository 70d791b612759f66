#!/bin/sh
# Install Go, and the crates and Go modules that the jobs download, under $PEERS (default ~/.cache/onefold-peers).
# Needs micromamba and Debian's apt. For uv, Node.js and Codex, run: bench/race/install.sh tools node codex
set -eu
PEERS=${PEERS:-$HOME/.cache/onefold-peers}
mkdir -p "$PEERS/debian"
[ -d "$PEERS/go" ] || micromamba create -q -y -p "$PEERS/go" -c conda-forge go-nocgo
cd "$PEERS/debian"
apt-get download -qq librust-regex-syntax-dev golang-github-google-go-cmp-dev
for package in *.deb; do
    dpkg -x "$package" .
done
