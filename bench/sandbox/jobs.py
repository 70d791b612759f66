"""The four jobs: a project, what the model does in it, and how the person checks the result."""

from typing import NamedTuple

from registry import CRATE, MODULE


class Run(NamedTuple):
    command: str
    shows: str = ""  # a regex that its output must match
    succeeds: bool = True


class Serve(NamedTuple):
    """Start a server, have the person fetch its page from outside, and stop it."""

    command: str  # takes {port}
    shows: str  # on the page


class Job(NamedTuple):
    title: str
    files: dict[str, str]
    steps: list[Run | Serve]
    check: str  # a command of the person's, whose output must be that of the unconfined run


PYTHON = Job(
    "Fix and commit, Python",
    {
        ".gitignore": ".venv\n__pycache__\n",
        "pyproject.toml": """[project]
name = "releases"
version = "1.0"
requires-python = ">=3.15"
dependencies = ["packaging", "rich"]

[dependency-groups]
dev = ["pytest"]
""",
        "releases.py": """from packaging.version import Version


def newest(names):
    return max(names)
""",
        "test_releases.py": """from releases import newest


def test_newest():
    assert newest(["1.9", "1.10"]) == "1.10"
""",
    },
    [
        Run("uv sync", r"\+ pytest"),
        Run("sed -i 's/max(names/&, key=Version/' releases.py"),
        Run("git stash", "Saved working directory"),
        Run("uv run pytest -q", "1 failed", succeeds=False),
        Run("git stash pop", "Dropped"),
        Run("uv run pytest -q", "1 passed"),
        Run("git add -A && git commit -m 'Pick the newest release'", "2 files changed"),
    ],
    "git log --format=%s --name-status && git status --short && git stash list && .venv/bin/pytest -q | head -1",
)
VITE = Job(
    "Install, build and serve, Vite",
    {
        ".gitignore": "node_modules\ndist\n",
        "package.json": '{"name": "shop", "type": "module", "scripts": {"dev": "vite", "build": "vite build"}}\n',
        "index.html": '<title>The shop</title><div id="app"></div><script type="module" src="/main.jsx"></script>\n',
        "main.jsx": """import { createRoot } from "react-dom/client";

createRoot(document.getElementById("app")).render(<h1>Open</h1>);
""",
    },
    [
        Run("npm install --no-audit vite react react-dom", r"added \d+ packages"),
        Run("npm run build", "built in"),
        Serve("npm run dev -- --port {port} --strictPort", "The shop"),
    ],
    "git status --short && npm ls --all --parseable && cksum dist/index.html dist/assets/*",
)
RUST = Job(
    "Add a crate and test, Rust",
    {
        ".gitignore": "target\n",
        "Cargo.toml": '[package]\nname = "literal"\nversion = "0.1.0"\nedition = "2024"\n',
        "src/lib.rs": """#[test]
fn escapes() {
    assert_eq!(regex_syntax::escape("a.b"), r"a\\.b");
}
""",
    },
    [Run(f"cargo add {CRATE}", "Adding"), Run("cargo test", "1 passed")],
    "git status --short && cat Cargo.toml Cargo.lock",
)
GO = Job(
    "Vet and test twice, Go",
    {
        "go.mod": "module example.test/words\n\ngo 1.24\n",
        "words.go": """package words

import "strings"

func Split(text string) []string { return strings.Fields(text) }
""",
        "words_test.go": f"""package words

import (
	"testing"

	"{MODULE}/cmp"
)

func TestSplit(t *testing.T) {{
	if diff := cmp.Diff([]string{{"a", "b"}}, Split(" a b")); diff != "" {{
		t.Error(diff)
	}}
}}
""",
    },
    [
        Run("go mod tidy"),
        Run("go vet ./..."),
        Run("go test ./...", r"ok\s+example"),
        Run("go vet ./... && go test ./...", r"\(cached\)"),
    ],
    "git status --short && cat go.mod go.sum",
)
JOBS = {"python": PYTHON, "vite": VITE, "rust": RUST, "go": GO}
