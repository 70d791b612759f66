"""The plug-ins in examples/, installed as a person would."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from extending import plug_in
from harness import SOURCE
from isolation import WINDOWS
from script import call


@pytest.fixture(autouse=True)
def installed(onefold):
    shutil.copytree(SOURCE.with_name("examples"), onefold.config / "tools")


@pytest.fixture
def shop(onefold):
    with closing(sqlite3.connect(onefold.work / "shop #1.db")) as database:
        database.executescript("CREATE TABLE sales (city, sum); INSERT INTO sales VALUES ('北京', 4), ('Oslo', 3);")
    return onefold.work / "shop #1.db"


def query(sql, path="shop #1.db", **arguments):
    return call("query_sqlite", path=path, sql=sql, **arguments)


def test_query_sqlite_returns_rows_also_in_read_only_mode(onefold, shop):
    steps = [query("SELECT * FROM sales", limit=1), query("SELECT total(sum) AS n FROM sales"), query("", limit=0)]
    first, total, none = onefold.results(*steps, args=["--read-only"])
    assert json.loads(first) == {"columns": ["city", "sum"], "rows": [["北京", 4]], "more": True}
    assert json.loads(total) == {"columns": ["n"], "rows": [[7]], "more": False}
    assert "limit: Input should be greater than or equal to 1" in none


def test_query_sqlite_changes_nothing_and_stays_in_the_workdir(onefold, shop):
    before, copy = shop.read_bytes(), onefold.outside / "copy.db"
    writes = [query(sql) for sql in ("DELETE FROM sales", f"VACUUM INTO '{copy}'", f"ATTACH '{copy}' AS other")]
    *refused, outside = onefold.results(*writes, query("SELECT 1", "missing.db"), query("SELECT 1", str(copy)))
    assert all("a single SELECT" in result for result in refused) and "outside the workdir" in outside
    assert shop.read_bytes() == before and not copy.exists() and not (onefold.work / "missing.db").exists()


def test_query_sqlite_stops_at_its_time_limit(onefold, shop):
    plug_in(onefold, "shorter", "import agent\nagent.TOOL_HANDLERS['query_sqlite'].timeout = 0.5")
    [result] = onefold.results(
        query("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT max(i) FROM n")
    )
    assert "timed out" in result


@pytest.mark.skipif(WINDOWS, reason="commands ask first there")
def test_line_history_shows_the_commits_that_touched_the_lines(onefold):
    name = "it's $(odd).py"
    onefold.write(name, "retries = 1\n\n\nname = 'a'\n")
    onefold.commit_all()
    for text, message in (("retries = 3\n\n\nname = 'a'\n", "Retry more"), ("retries = 3\n\n\nname = 'b'\n", "Rename")):
        onefold.write(name, text)
        onefold.git("commit", "-qam", message)
    steps = [call("line_history", path=name, first=first, last=last) for first, last in ((1, 1), (2, 1), (90, 91))]
    history, backwards, beyond = onefold.results(*steps, args=["--read-only"])
    assert "Retry more" in history and "+retries = 3" in history and "Rename" not in history
    assert "last at least first" in backwards and "has only 4 lines" in beyond
