"""Toolchains' caches: commands read the person's, write in ours, and never change the real ones."""

import os
import shutil
import time

import pytest
from harness import finish
from loopback import wait_until
from sandboxes import commands, each_sandbox, each_user, failed, linux_only, use
from script import bash, read

pytestmark = linux_only
SECRET = "Zq81hf7Kq0plmN4x"
GB = 2**30
PLACES = {  # in the home folder, and as a toolchain finds it
    ".cache": "${XDG_CACHE_HOME:-$HOME/.cache}",
    ".npm": "${npm_config_cache:-$HOME/.npm}",
    ".local/share/pnpm/store": "$pnpm_config_store_dir",
    ".cargo": "${CARGO_HOME:-$HOME/.cargo}",
    "go/pkg": "${GOPATH:-$HOME/go}/pkg",
    ".m2": "${MAVEN_USER_HOME:-$HOME/.m2}",
    ".gradle": "${GRADLE_USER_HOME:-$HOME/.gradle}",
}
CACHE = PLACES[".cache"]
WITHOUT_OVERLAY = """case " $* " in
*" --overlay"*) echo "bwrap: Unknown option --overlay-src" >&2; exit 1 ;;
" --help ") {bwrap} --help | grep -v overlay; exit ;;
esac"""
FAILING_OVERLAY = """case " $* " in *" --overlay"*) echo "bwrap: Can't make overlay mount" >&2; exit 1 ;; esac"""


def wrap_bubblewrap(onefold, script):
    bwrap = shutil.which("bwrap")
    text = f'#!/bin/sh\n{script.format(bwrap=bwrap)}\nexec {bwrap} "$@"\n'
    wrapper = onefold.write(onefold.outside / "bin/bwrap", text)
    wrapper.chmod(0o755)
    onefold.env["PATH"] = f"{wrapper.parent}:{os.environ['PATH']}"


@pytest.fixture
def layered(onefold):
    use(onefold, "bubblewrap")
    onefold.write(onefold.home / ".cache/tool/old", "real\n")
    return onefold


@pytest.fixture(params=["as installed", "without --overlay"])
def each_bubblewrap(request, layered):
    if request.param != "as installed":
        wrap_bubblewrap(layered, WITHOUT_OVERLAY)


def fill(onefold, *names):
    for name in names:
        onefold.write(onefold.home / name, "real\n")


def contents(*folders):
    return {path: path.is_file() and path.read_bytes() for folder in folders for path in folder.rglob("*")}


def real_caches(onefold):
    return contents(*(onefold.home / place for place in PLACES))


def in_each_cache(command):
    return "set -e; " + "; ".join(f'mkdir -p "{place}"; cd "{place}"; {command}' for place in PLACES.values())


# --- Layers


@each_user
def test_commands_read_the_real_caches_and_their_changes_last_in_layers(layered, each_bubblewrap, user):
    fill(layered, *(f"{place}/{name}" for place in PLACES for name in ("changed", "deleted")))
    before = real_caches(layered)
    [first] = commands(layered, in_each_cache("cat changed; echo more >> changed; rm deleted; touch new"), user=user)
    [second] = commands(layered, in_each_cache("cat changed; test ! -e deleted; test -e new"), user=user)
    assert first.split() == ["real"] * len(PLACES)
    assert second.split() == ["real", "more"] * len(PLACES)
    assert real_caches(layered) == before


def test_read_file_sees_what_commands_see(layered, each_bubblewrap):
    fill(layered, ".cache/tool/untouched")
    paths = [str(layered.home / ".cache/tool" / name) for name in ("old", "new", "untouched")]
    _, old, new, untouched = layered.results(bash("cd ~/.cache/tool; echo ours | tee old new"), *map(read, paths))
    assert "ours" in old and "ours" in new and "real" in untouched


def test_another_project_does_not_see_the_layer(layered):
    commands(layered, "echo ours > ~/.cache/tool/old")
    assert commands(layered, "cat ~/.cache/tool/old", cwd=layered.outside) == ["real"]


def test_two_agents_in_one_project_have_a_layer_each(layered, each_bubblewrap):
    waiting = "echo first > ~/.cache/tool/old; touch ready; until [ -e over ]; do sleep 0.05; done"
    layered.server.script = [bash(f"{waiting}; cat ~/.cache/tool/old > seen")]
    first = layered.start("-p", "Wait")
    wait_until((layered.work / "ready").exists)
    assert commands(layered, "cat ~/.cache/tool/old && echo second > ~/.cache/tool/old") == ["real"]
    layered.write("over")
    assert finish(first).code == 0 and layered.read("seen") == "first\n"


@pytest.mark.parametrize(
    ("variable", "inside"),
    [
        ("XDG_CACHE_HOME", "."),
        ("NPM_CONFIG_CACHE", "."),
        ("GOMODCACHE", "."),
        ("CARGO_HOME", "."),
        ("PNPM_HOME", "store"),
        ("XDG_STATE_HOME", "pnpm"),
    ],
)
def test_a_cache_that_a_variable_has_moved(layered, variable, inside):
    moved = layered.outside / "odd, name"
    file = layered.write(moved / inside / "old", "real\n")
    command = f'cd "${variable}/{inside}" && cat old && echo ours > old && touch ~/.cache/tool/new'
    assert commands(layered, command, env={variable: moved}) == ["real"]
    assert file.read_text() == "real\n"


@pytest.mark.parametrize(("settings", "name"), [(".config/go/env", "GOMODCACHE"), (".npmrc", "cache")])
def test_a_cache_that_a_saved_setting_has_moved(layered, settings, name):
    layered.write(layered.home / settings, f"{name}={layered.outside}\n")
    file = layered.write(layered.outside / "old", "real\n")
    assert commands(layered, f"cat {file} && echo ours > {file}") == ["real"]
    assert file.read_text() == "real\n"


def test_the_persons_settings_may_be_links(layered, each_bubblewrap):
    fill(layered, "dotfiles/cargo.toml", ".cargo/registry/old")
    (layered.home / ".cargo/config.toml").symlink_to(layered.home / "dotfiles/cargo.toml")
    assert commands(layered, "cat ~/.cargo/config.toml ~/.cache/tool/old") == ["real\nreal"]


def test_a_project_in_gopath_has_warm_modules(layered):
    fill(layered, "go/pkg/mod/old", "go/src/project/main.go")
    project = layered.home / "go/src/project"
    assert commands(layered, "cat ~/go/pkg/mod/old && touch ~/go/pkg/mod/new made", cwd=project) == ["real"]
    assert (project / "made").exists() and not (layered.home / "go/pkg/mod/new").exists()


def test_pnpm_gets_the_path_that_it_will_use_outside(layered):
    layered.write(layered.outside / "pnpm").chmod(0o755)
    [store] = commands(layered, "echo $pnpm_config_store_dir", env={"PATH": f"{layered.outside}:{os.environ['PATH']}"})
    assert store == str(layered.home / ".local/share/pnpm/store")


def test_a_layer_that_cannot_mount_gives_way_to_a_folder_of_ours(layered):
    wrap_bubblewrap(layered, FAILING_OVERLAY)
    [place] = commands(layered, f"mkdir {CACHE}/tool && echo ours > {CACHE}/tool/old && echo {CACHE}")
    assert place.startswith(str(layered.data))
    assert commands(layered, f"cat {CACHE}/tool/old ~/.cache/tool/old") == ["ours\nreal"]


# --- Either backend


@each_sandbox
def test_a_missing_cache_is_writable_and_lasts(onefold, sandbox):
    use(onefold, sandbox)
    commands(onefold, in_each_cache("echo ours > new"))
    [listing] = commands(onefold, in_each_cache("cat new"))
    assert listing.split() == ["ours"] * len(PLACES)
    assert not real_caches(onefold)


@each_sandbox
def test_programs_and_settings_in_a_cache_stay_read_only(onefold, sandbox):
    use(onefold, sandbox)
    fill(onefold, ".cargo/bin/tool", ".cargo/config.toml", "go/bin/tool", "go/pkg/old")
    cargo = PLACES[".cargo"]
    writes = [f"echo ours > {path}" for path in (f"{cargo}/bin/tool", f"{cargo}/config.toml", "~/go/bin/new")]
    seen, *results = commands(onefold, f"cat {cargo}/bin/tool {cargo}/config.toml", *writes)
    assert seen == "real\nreal" and all(map(failed, results))


@pytest.mark.parametrize("sandbox", ["bubblewrap", "without --overlay", "landlock"])
def test_credentials_in_a_cache_stay_hidden(onefold, sandbox):
    use(onefold, "landlock" if sandbox == "landlock" else "bubblewrap")
    if sandbox == "without --overlay":
        wrap_bubblewrap(onefold, WITHOUT_OVERLAY)
    files = {
        (".cargo", "credentials.toml"): f'token = "{SECRET}"\n',
        (".cache", "huggingface/token"): SECRET,
        (".m2", "settings.xml"): f"<settings><url>plain</url><password>{SECRET}</password></settings>",
        (".gradle", "gradle.properties"): f"mode=plain\nrepoPassword={SECRET}\n",
    }
    for (place, name), text in files.items():
        onefold.write(onefold.home / place / name, text)
    paths = " ".join(f"{PLACES[place]}/{name} ~/{place}/{name}" for place, name in files)
    commands(onefold, f"cat {paths} > seen")
    assert SECRET not in onefold.read("seen")
    assert "<url>plain" in onefold.read("seen") and "mode=plain" in onefold.read("seen")


@each_sandbox
def test_a_workdir_in_a_cache_really_gets_its_writes(onefold, sandbox):
    use(onefold, sandbox)
    fill(onefold, ".cache/project/main.py", ".cache/tool/old")
    project = onefold.home / ".cache/project"
    [result] = commands(onefold, f"touch made && mkdir -p {CACHE}/tool && touch {CACHE}/tool/new", cwd=project)
    assert not failed(result) and (project / "made").exists()
    assert not (onefold.home / ".cache/tool/new").exists()


@each_sandbox
def test_the_runtime_folder_is_writable(onefold, sandbox):
    use(onefold, sandbox)
    [result] = commands(onefold, "mkdir $XDG_RUNTIME_DIR/locks", env={"XDG_RUNTIME_DIR": onefold.outside})
    assert not failed(result) and not (onefold.outside / "locks").exists()


# --- Landlock


@each_user
def test_any_tool_can_write_its_cache_and_browsers_are_still_found(onefold, user):
    use(onefold, "landlock")
    fill(onefold, ".cache/tool/lock", ".cache/ms-playwright/chromium-1/chrome")
    before = real_caches(onefold)
    writing = "mkdir -p tool ms-playwright/firefox-1 && echo ours > tool/lock"
    assert commands(onefold, f"cd {CACHE} && {writing} && cat ms-playwright/chromium-1/chrome", user=user) == ["real"]
    assert real_caches(onefold) == before


def test_a_link_that_a_command_left_is_not_followed(onefold):
    use(onefold, "landlock")
    commands(onefold, f"ln -s {onefold.outside} {CACHE}/ms-playwright")
    fill(onefold, ".cache/ms-playwright/chromium-1/chrome")
    commands(onefold, "true")
    assert not contents(onefold.outside)


def test_go_reads_the_real_modules_before_the_persons_mirror(onefold):
    use(onefold, "landlock")
    fill(onefold, "go/pkg/mod/cache/download/old")
    onefold.write(onefold.home / ".config/go/env", "GOPROXY=https://mirror.example\n")
    assert commands(onefold, "echo $GOPROXY") == [
        f"file://{onefold.home}/go/pkg/mod/cache/download,https://mirror.example"
    ]


def test_go_goes_on_to_the_default_of_its_own_installation(onefold):
    use(onefold, "landlock")
    fill(onefold, "go/pkg/mod/cache/download/old")
    onefold.write(onefold.outside / "bin/go", "#!/bin/sh\n").chmod(0o755)
    onefold.write(onefold.outside / "go.env", "# Defaults\nGOPROXY=https://usual.example,direct\n")
    path = f"{onefold.outside / 'bin'}:{onefold.environment()['PATH']}"
    [proxies] = commands(onefold, "echo $GOPROXY", env={"PATH": path})
    assert proxies.endswith("/cache/download,https://usual.example,direct")


def test_maven_finds_its_settings_though_the_data_folder_has_a_space(onefold):
    use(onefold, "landlock")
    onefold.write(onefold.home / ".m2/settings.xml", "<settings/>")
    command = "set -- $MAVEN_OPTS; echo $#; cat ${1#-Duser.home=}/.m2/settings.xml; mkdir ${2#*=}"
    assert commands(onefold, command, env={"XDG_DATA_HOME": onefold.home / "my data"}) == ["3\n<settings/>"]


# --- The bound


def old_layer(onefold, name, days, size):
    """With a read-only folder, as Go leaves them."""
    folder = onefold.data / "layers" / name
    onefold.write(folder / "module/file").parent.chmod(0o500)
    onefold.write(folder.with_suffix(".size"), str(size))
    os.utime(folder, (time.time() - days * 86400,) * 2)


@each_user
def test_the_oldest_layers_go_once_all_are_too_large_or_too_old(layered, user):
    for name, days, size in (("recent", 1, 6 * GB), ("surplus", 2, 6 * GB), ("small", 29, 1), ("stale", 31, 1)):
        old_layer(layered, name, days, size)
    store = layered.data / "layers"

    def tidied(_request):
        wait_until(lambda: not (store / "stale").exists() and not any(store.glob("*.old")))
        return "Done."

    layered.results(bash("true"), tidied, user=user)
    assert [name for name in ("recent", "surplus", "small") if (store / name).exists()] == ["recent", "small"]


def test_a_layer_is_measured_and_starts_afresh_once_it_is_too_large(layered):
    commands(layered, "head -c 1000000 /dev/urandom > ~/.cache/tool/new")
    [record] = layered.data.glob("layers/*.size")
    os.utime(record, (time.time() - 7200,) * 2)
    layered.results(bash("true"), lambda _: wait_until(lambda: int(record.read_text() or 0) >= 1_000_000) and "Done.")
    record.write_text(str(11 * GB))
    assert commands(layered, "ls ~/.cache/tool") == ["old"]
