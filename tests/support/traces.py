"""A stand-in for Langfuse that decodes what the real SDK exports.

    def test_something(onefold, sink):          # asking for `sink` turns tracing on
        onefold.results(bash("echo hi"))
        [root] = sink.roots
        assert [span.type for span in sink.children(root)] == ["generation", "tool", "generation"]
        assert sink.of_type("generation")[0].usage["output"] == 20
        assert root.attributes["session.id"] and b"secret" not in sink.raw

Set `sink.mode` to "401" to reject every key, or to "silent" to accept connections and never answer.
sink.close() makes the port refuse.
"""

import base64
import gzip
import json
from dataclasses import dataclass

from loopback import Http, Site

# Lazy, so that the benchmark can use the sink without protobuf.
lazy import langfuse.api
lazy from langfuse.api.core.pydantic_utilities import parse_obj_as
lazy from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

EXPORT_PATH = "/api/public/otel/v1/traces"
PUBLIC_KEY = "pk-lf-dummy-0123456789"
SECRET_KEY = "sk-lf-dummy-9876543210"
PROJECT = "project-1"


@dataclass
class Span:
    name: str
    trace_id: str
    id: str
    parent: str | None
    start: float  # seconds since the epoch
    end: float
    scope: str
    failed: bool  # the OpenTelemetry status, as opposed to Langfuse's level
    attributes: dict

    def field(self, name):
        """The attribute langfuse.observation.NAME, parsed if it holds JSON."""
        value = self.attributes.get(f"langfuse.observation.{name}")
        try:
            return json.loads(value)
        except TypeError, ValueError:
            return value

    type = property(lambda self: self.field("type"))
    input = property(lambda self: self.field("input"))
    output = property(lambda self: self.field("output"))
    level = property(lambda self: self.field("level"))
    model = property(lambda self: self.field("model.name"))
    usage = property(lambda self: self.field("usage_details"))
    cost = property(lambda self: self.field("cost_details"))


def plain(value):
    kind = value.WhichOneof("value")
    return (
        [plain(item) for item in value.array_value.values] if kind == "array_value" else kind and getattr(value, kind)
    )


def decode(payload):
    for resource in ExportTraceServiceRequest.FromString(payload).resource_spans:
        for group in resource.scope_spans:
            for span in group.spans:
                yield Span(
                    name=span.name,
                    trace_id=span.trace_id.hex(),
                    id=span.span_id.hex(),
                    parent=span.parent_span_id.hex() or None,
                    start=span.start_time_unix_nano / 1e9,
                    end=span.end_time_unix_nano / 1e9,
                    scope=group.scope.name,
                    failed=span.status.code == span.status.STATUS_CODE_ERROR,
                    attributes={pair.key: plain(pair.value) for pair in span.attributes},
                )


def checked(name, body):
    """Against the SDK's own type for it."""
    kind = getattr(langfuse.api, name)
    parsed = parse_obj_as(kind, body)
    assert not parsed.model_extra, f"unknown fields: {parsed.model_extra}"
    return body


class TraceSink(Site):
    def __init__(self, mode="ok", port=0):
        self.mode = mode
        self.exports = []  # the accepted export requests; `log` has every request
        self.scores, self.datasets, self.items = {}, {}, {}  # by id or name, as a second one replaces the first
        project = {"id": PROJECT, "name": "Tests", "metadata": {}, "organization": {"id": "org-1", "name": "Tests"}}
        routes = {
            EXPORT_PATH: self.export,
            "/api/public/projects": Http(200, {"data": [project]}),
            "/api/public/scores": self.add_scores,
            "/api/public/v2/datasets": self.add_dataset,
            "/api/public/dataset-items": self.add_item,
        }
        super().__init__(routes, port)

    @property
    def env(self):
        return {"LANGFUSE_BASE_URL": self.url, "LANGFUSE_PUBLIC_KEY": PUBLIC_KEY, "LANGFUSE_SECRET_KEY": SECRET_KEY}

    def answer(self, request, connection):
        expected = "Basic " + base64.b64encode(f"{PUBLIC_KEY}:{SECRET_KEY}".encode()).decode()
        if self.mode == "silent":
            connection.hang()
        elif self.mode == "401" or request.headers.get("authorization") != expected:
            connection.send(
                Http(401, {"message": "Invalid credentials. Confirm that you've configured the correct host."})
            )
        else:
            super().answer(request, connection)

    def problems(self):
        outputs = [span.output for span in self.of_type("generation") if isinstance(span.output, dict)]
        if any(not isinstance(output.get("thinking", []), list) for output in outputs):
            return [*super().problems(), "Langfuse shows a reply as raw JSON unless its thinking is a list"]
        return super().problems()

    def add_scores(self, request):
        for score in json.loads(request.raw):
            self.scores[score["id"]] = checked("CreateScoreRequest", score)
        return Http(202, {})

    def add_dataset(self, request):
        name = json.loads(request.raw)["name"]
        self.datasets.setdefault(name, {"id": f"dataset-{len(self.datasets)}", "name": name, "projectId": PROJECT})
        return Http(200, self.datasets[name])

    def add_item(self, request):
        item = json.loads(request.raw)
        if item["datasetName"] not in self.datasets:
            return Http(404, {"message": "Dataset not found"})
        self.items[item["id"]] = item
        return Http(200, item)

    def export(self, request):
        self.exports.append(request)
        return Http(200, b"", {"content-type": "application/x-protobuf"})

    @property
    def payloads(self):
        """The body of each export, decompressed."""
        return [gzip.decompress(r.raw) if r.headers.get("content-encoding") == "gzip" else r.raw for r in self.exports]

    @property
    def raw(self):
        return b"".join(self.payloads)

    @property
    def sizes(self):
        """The decompressed size of each export."""
        return [len(payload) for payload in self.payloads]

    @property
    def spans(self):
        return sorted((span for payload in self.payloads for span in decode(payload)), key=lambda span: span.start)

    @property
    def roots(self):
        return [span for span in self.spans if span.parent is None]

    def of_type(self, kind):
        return [span for span in self.spans if span.type == kind]

    def children(self, parent):
        return [span for span in self.spans if span.parent == parent.id]
