#!/usr/bin/env bash
# Runs tests on a Windows CPython under Wine, with cmd.exe and code page 936: tests/wine.sh [PYTEST ARGUMENT...]
# The first run sets up about 2 GB in $ONEFOLD_WINE. It needs Debian or Ubuntu on x86-64, micromamba and uv.
# Where conda-forge has no Python 3.15 for Windows, it runs a copy of the project that is rewritten for 3.14.
set -euo pipefail
project=$(cd "$(dirname "$0")/.." && pwd)
rig=${ONEFOLD_WINE:-${XDG_CACHE_HOME:-$HOME/.cache}/onefold-wine}

set_up() {
    packages="wine wine64 locales iproute2 binutils-mingw-w64-x86-64"
    if ! dpkg -s $packages >/dev/null 2>&1; then
        as_root=$([ "$(id -u)" = 0 ] || echo sudo)
        $as_root apt-get update -qq
        $as_root apt-get install -y -qq --no-install-recommends $packages
    fi
    rm -rf py msys programs ready*
    mkdir -p locale home programs/Git
    localedef -i zh_CN -f UTF-8 locale/zh_CN.UTF-8
    micromamba create -q -y -p "$rig/py" --platform win-64 -c conda-forge "python=$version"
    # Git Bash is MSYS2's bash, so that stands in for it.
    micromamba create -q -y -p "$rig/msys" --platform win-64 -c conda-forge m2-bash
    cp -R msys/Library/usr/bin programs/Git/bin
    mkdir programs/tmp

    cat > wine <<END
#!/bin/sh
exec env -i PATH=/usr/bin:/bin HOME="$rig/home" TERM=xterm WINEPREFIX="$rig/prefix" WINEDEBUG=-all \\
    WINEDLLOVERRIDES=mscoree,mshtml= LOCPATH="$rig/locale" LANG=zh_CN.UTF-8 PYTHONUTF8=1 \\
    WINEPATH="Z:$rig/py;Z:$rig/py/Library/bin" ONEFOLD_TEST_PROGRAM_FILES="Z:$rig/programs" wine "\$@"
END
    chmod +x wine
    offline ./wine wineboot -i
    offline ./wine winecfg -v win10

    # Wine 8 lacks a DLL that Rust extensions import.
    printf 'LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng=advapi32.SystemFunction036\n' > prng.def
    x86_64-w64-mingw32-ld --shared -e 0 -o prefix/drive_c/windows/system32/bcryptprimitives.dll prng.def
    touch "ready-$version"
}

has_python_315() {
    [ -e ready-3.15 ] || micromamba create -q -y --dry-run -p "$rig/trial" --platform win-64 -c conda-forge \
        python=3.15 >/dev/null 2>&1
}

# Makes $project a scratch copy that Python 3.14 can run.
bridge() {
    rm -rf bridged
    mkdir bridged
    cp -R "$project"/{agent.py,onefold_plugins,pyproject.toml,.env.example,docs,examples,tests} bridged
    uv run -q --no-project --python 3.15 "$project/tests/support/wine/bridge.py" bridged
    cp "$project/tests/support/wine/stand_ins.py" py/Lib/site-packages
    project=$rig/bridged
}

# With loopback as the only network. Wine's server makes the sockets, so it must not outlive the namespace.
# Python under Wine can write to a pipe, but not to a redirected file.
offline() {
    local script='ip link set lo up && "$@"; status=$?; WINEPREFIX="$0" wineserver -w; exit $status'
    unshare --map-root-user --net sh -c "$script" "$rig/prefix" "$@" </dev/null 2>&1 | cat
}

mkdir -p "$rig"
cd "$rig"
rig=$PWD
version=$(has_python_315 && echo 3.15 || echo 3.14)
[ -e "ready-$version" ] || set_up
uv pip install -q --upgrade --only-binary :all: --python-platform windows --python-version "$version" \
    --target py/Lib/site-packages -r "$project/pyproject.toml" --extra test
cp "$project/tests/support/wine/sitecustomize.py" py/Lib/site-packages
[ "$version" = 3.15 ] || bridge

cd "$project"
[ $# -gt 0 ] || set -- tests/core/test_{windows,reading,editing,edit_properties,encodings,snapshots}.py
offline "$rig/wine" "$rig/py/python.exe" -m pytest -p no:cacheprovider "$@"
