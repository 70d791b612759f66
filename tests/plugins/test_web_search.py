"""web_search against each service's documented replies, the real ddgs library, and a real searx."""

import json
import shutil
import socket
import subprocess

import pytest
from extending import plug_in, shorten_web_limit
from loopback import Http, wait_until
from script import call

KEY = "search-dummy-0123456789"
PATHS = {"searxng": "/search", "tavily": "/search", "brave": "/res/v1/web/search"}


def search(query):
    return call("web_search", query=query)


def settings(service, url):
    prefix = service.upper()
    return {"SEARXNG_URL": url} if service == "searxng" else {f"{prefix}_API_KEY": KEY, f"{prefix}_BASE_URL": url}


def listing(service, count):
    snippet = "description" if service == "brave" else "content"
    hits = [
        {"title": f"标题 {n}", "url": f"https://news.test/{n}?a=1&copy=2", snippet: "R&amp;D <strong>grew</strong>\n9%"}
        for n in range(count)
    ]
    if service == "brave":  # it leaves "web" out when it found nothing
        return {"type": "search", **({"web": {"type": "search", "results": hits}} if hits else {})}
    return {"query": "q", "results": hits, **({"unresponsive_engines": []} if service == "searxng" else {})}


def query_of(request):
    return request.query.get("q") or request.body["query"]


@pytest.mark.parametrize("service", PATHS)
def test_results_and_each_kind_of_failure_are_told_apart(onefold, site, service):
    replies = {
        "增长 & more": Http(200, listing(service, 20)),
        "nothing": Http(200, listing(service, 0)),
        "limited": Http(429, {"detail": {"error": "Too many requests"}}),
        "denied": Http({"searxng": 403, "tavily": 401, "brave": 422}[service], {}),
        "broken": Http(502, "Bad gateway"),
        "portal": Http(200, "<h1>Sign in</h1>"),
    }
    web = site({PATHS[service]: lambda request: replies[query_of(request)]})

    def once_it_is_gone(_):
        web.close()
        return search("gone")

    found, nothing, *failures = onefold.results(*map(search, replies), once_it_is_gone, env=settings(service, web.url))
    assert found.split("\n\n") == [f"标题 {n}\nhttps://news.test/{n}?a=1&copy=2\nR&D grew 9%" for n in range(6)]
    assert nothing.startswith("No results. Try")
    fix = "search.formats" if service == "searxng" else f"{service.upper()}_API_KEY"
    for result, words in zip(failures, ["rate-limiting", fix, "HTTP 502", "unreachable", "unreachable"], strict=True):
        assert words in result and "Try another way" in result
    first = web.log[0]
    sent = {
        "searxng": first.method == "GET" and first.query.get("format") == "json",
        "tavily": first.method == "POST" and first.headers.get("authorization") == f"Bearer {KEY}",
        "brave": first.method == "GET" and first.headers.get("x-subscription-token") == KEY,
    }
    assert sent[service]


def test_searxng_with_failed_engines_is_not_taken_for_no_results(onefold, site):
    web = site({"/search": Http(200, {"results": [], "unresponsive_engines": [["google", "too many requests"]]})})
    [result] = onefold.results(search("growth"), env={"SEARXNG_URL": f"{web.url}/search"})
    assert "too many requests" in result and "Try another way" in result


def test_a_silent_service_runs_into_the_time_limit(onefold, site):
    web = site({"/search": lambda _: web.closed.wait() and Http(200, {})})
    shorten_web_limit(onefold, 0.5)
    [result] = onefold.results(search("growth"), env={"SEARXNG_URL": web.url})
    assert "unreachable" in result and "Try another way" in result


def test_no_secret_or_oversized_query_is_sent_and_a_key_follows_no_redirect(onefold, site):
    other = site()
    web = site({"/search": Http(307, "", {"Location": f"{other.url}/search"})})
    steps = [search(" "), search("x" * 401), search(f"what is {KEY}")]
    blank, long, moved = onefold.results(*steps, env=settings("tavily", web.url))
    assert "1 to 400" in blank and "1 to 400" in long and "HTTP 307" in moved
    assert [query_of(request) for request in web.log] == ["what is [hidden:TAVILY_API_KEY]"]
    assert not other.log


def test_searxng_comes_before_tavily_and_tavily_before_brave(onefold, site):
    web = site()
    env = settings("brave", web.url) | settings("tavily", web.url)
    assert "(tavily)" in onefold.run("--tool", "web_search", "query=a", env=env).stderr
    assert "(searxng)" in onefold.run("--tool", "web_search", "query=a", env=env | {"SEARXNG_URL": web.url}).stderr


def test_keyless_search_tells_results_none_a_rate_limit_and_no_connection_apart(onefold, site):
    page = '<div class="result__body"><h2>Review</h2><a href="https://news.test/2024">It grew 9%.</a></div>'
    replies = {
        "growth": Http(200, page),
        "nothing": Http(200, "<p>No results.</p>"),
        "limited": Http(429, "Slow down"),
        "challenged": Http(202, "Are you a robot?"),
        "broken": Http(503, "Down"),
    }
    proxy = site({"http://engine.test/": lambda request: replies[request.query["q"]]})
    only_our_engine = """
        from ddgs.engines import ENGINES
        ENGINES["text"] = {"duckduckgo": ENGINES["text"]["duckduckgo"]}
        ENGINES["text"]["duckduckgo"].search_url = "http://engine.test/"
    """
    plug_in(onefold, "engine", only_our_engine)

    def once_it_is_gone(_):
        proxy.close()
        return search("ratelimit 429")

    found, nothing, *failures = onefold.results(*map(search, replies), once_it_is_gone, env={"HTTP_PROXY": proxy.url})
    assert found == "Review\nhttps://news.test/2024\nIt grew 9%."
    assert nothing.startswith("No results")
    for result, words in zip(failures, ["rate-limiting", "rate-limiting", "HTTP 503", "unreachable"], strict=True):
        assert words in result and "Try another way" in result


@pytest.fixture
def searx(onefold, site):
    """Debian's searx, whose only engine is a server of ours."""
    if not (program := shutil.which("searx-run")):
        pytest.skip("needs searx")
    hit = {"link": "https://news.test/2024", "name": "Market review", "text": "It grew 9%."}
    replies = {"growth": Http(200, [hit]), "nothing": Http(200, []), "limited": Http(429, "Slow down")}
    engine = site({"/": lambda request: replies[request.query["q"]]})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    own = {"name": "own", "shortcut": "o", "engine": "json_engine", "search_url": engine.url + "/?q={query}"}
    own |= {"url_query": "link", "title_query": "name", "content_query": "text", "enable_http": True, "timeout": 20}
    config = {
        "general": {"debug": False, "instance_name": "test"},
        "brand": {},
        "search": {"safe_search": 0, "autocomplete": "", "default_lang": "en", "ban_time_on_fail": 5},
        "server": {"port": port, "bind_address": "127.0.0.1", "secret_key": "dummy", "base_url": False},
        "ui": {f"{part}_path": f"/usr/share/python3-searx/{part}" for part in ("static", "templates")},
        "outgoing": {"request_timeout": 20},
        "engines": [own],
        "locales": {"en": "English"},
        "doi_resolvers": {"own": engine.url},
        "default_doi_resolver": "own",
    }
    config["ui"] |= {"default_theme": "oscar", "default_locale": ""}
    config["search"]["max_ban_time_on_fail"] = 5
    config["server"] |= {"image_proxy": False, "http_protocol_version": "1.0"}
    path = onefold.write(onefold.outside / "settings.yml", json.dumps(config))
    env = onefold.environment({"SEARX_SETTINGS_PATH": path})

    def listening():
        assert process.poll() is None, "searx did not start"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program], env=env, cwd=onefold.outside) as process:
        try:
            wait_until(listening, 90)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def test_a_real_searx_gives_results_none_and_its_engines_rate_limit(onefold, searx):
    steps = map(search, ["growth", "nothing", "limited"])
    found, nothing, limited = onefold.results(*steps, env={"SEARXNG_URL": searx})
    assert found == "Market review\nhttps://news.test/2024\nIt grew 9%."
    assert nothing.startswith("No results")
    assert "too many requests" in limited and "Try another way" in limited
