import contextlib
import json
import sys
import threading

import openai
import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import reasonix
import reasonix.otel
from reasonix.broker import Broker
from reasonix.testing import ScriptedProvider, call, cut, finish, hang, raw, refuse, think

from ..observe import PNG, Seen, eventually

AT_ONCE = reasonix.Retry(delay=0)


class Watched:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracers = TracerProvider(shutdown_on_exit=False)
        self.tracers.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.meters = MeterProvider([self.reader], shutdown_on_exit=False)

    def spans(self, start=""):
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith(start)]

    def points(self):
        (scope,) = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {metric.name: metric.data.data_points for metric in scope.metrics}


@pytest.fixture
def watched(caplog):
    made = Watched()
    reasonix.otel.instrument(tracer_provider=made.tracers, meter_provider=made.meters)
    yield made
    reasonix.otel.uninstrument()
    assert not [r for r in caplog.get_records("call") if r.name.startswith("opentelemetry")]


def look(city: str) -> str:
    return "private result"


def test_spans_nest_and_never_leak_into_the_caller(watched, server):
    server.play(call("look", {"city": "private"}), "private answer")
    agent = reasonix.Agent(server.connect("gemini", price=reasonix.Price(1, 1)), tools=[look])
    with watched.tracers.get_tracer("app").start_as_current_span("view") as view:
        assert all(trace.get_current_span() is view for _ in agent.stream("private question"))
    (run,) = watched.spans("invoke_agent")
    inside = [
        s.name for s in watched.spans() if s.parent and s.parent.span_id == run.context.span_id
    ]
    assert inside == ["chat scripted", "execute_tool look", "chat scripted"]
    assert run.parent.span_id == view.get_span_context().span_id
    chat = watched.spans("chat")[1]
    assert chat.kind is trace.SpanKind.CLIENT
    assert chat.attributes["gen_ai.provider.name"] == "gcp.gemini"
    assert chat.attributes["gen_ai.response.finish_reasons"] == ("stop",)
    assert run.attributes["gen_ai.usage.input_tokens"] == 20
    assert run.attributes["reasonix.usage.cost"] == 0.00003
    assert not any("private" in span.to_json() for span in watched.spans())


def test_content_comes_only_by_the_standard_variable(watched, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "span_only")
    provider = ScriptedProvider([think("Hm."), call("look", {"city": "Oslo"})], "Cold.")
    asked = reasonix.Message("user", ["Where?", reasonix.Image(PNG)])
    reasonix.Agent(provider, tools=[look]).run(asked)
    last, (tool,) = watched.spans("chat")[1].attributes, watched.spans("execute_tool")
    kinds = [
        [part["type"] for part in m["parts"]] for m in json.loads(last["gen_ai.input.messages"])
    ]
    assert kinds == [["text", "image"], ["reasoning", "tool_call"], ["tool_call_response"]]
    assert "Cold." in last["gen_ai.output.messages"]
    assert tool.attributes["gen_ai.tool.call.result"] == "private result"


def test_retries_and_restarts_are_events_and_an_error_is_only_its_class(watched, server):
    server.play(refuse(503, "private"), ["half", cut()], refuse(400, "private"))
    with pytest.raises(reasonix.APIError):
        reasonix.Agent(server.connect(), replay=AT_ONCE).run("hi")
    first, second, run = watched.spans()
    assert [(e.name, e.attributes["http.response.status_code"]) for e in first.events] == [
        ("reasonix.retry", 503)
    ]
    assert first.attributes["error.type"] == "StreamInterruptedError"
    assert first.attributes["reasonix.usage.estimated"] is True
    assert "reasonix.restart" in [event.name for event in run.events]
    assert second.status.status_code is run.status.status_code is trace.StatusCode.ERROR
    assert not any("private" in span.to_json() for span in watched.spans())


def test_a_failed_tool_is_an_error_and_a_pause_is_none(watched):
    def crash() -> str:
        raise KeyError("private")

    def approve(asked):
        if asked.name == "look":
            raise reasonix.ApprovalPending
        return True

    provider = ScriptedProvider(call("crash"), call("look", {"city": "Oslo"}))
    with pytest.raises(reasonix.ApprovalPending):
        reasonix.Agent(provider, tools=[crash, look], approve=approve).run("hi")
    assert watched.spans("execute_tool crash")[0].attributes["error.type"] == "KeyError"
    assert watched.spans("invoke_agent")[0].status.is_ok


def test_a_stream_that_another_thread_closes_ends_its_spans(watched, server):
    server.play(["half", hang()])
    stream = reasonix.Agent(server.connect()).stream("hi")
    next(stream)
    closer = threading.Thread(target=stream.close)
    closer.start()
    closer.join()
    assert [span.name for span in watched.spans()] == ["chat scripted", "invoke_agent"]
    assert not trace.get_current_span().is_recording()


def test_a_pool_has_spans_of_its_members_and_a_cancel_keeps_its_usage(watched, server):
    server.play(refuse(503), ["half", hang()])
    pool, stop = reasonix.Pool([server.connect(), server.connect("anthropic")]), threading.Event()
    stream = pool.stream("hi", cancel=stop)
    next(stream)
    stop.set()
    assert Seen(stream).error.usage.estimated
    assert [s.attributes["gen_ai.provider.name"] for s in watched.spans()] == [
        "openai",
        "anthropic",
    ]


def test_calls_are_measured(watched):
    class Embedder(ScriptedProvider):
        def _embed(self, texts, dimensions, purpose, cancel):
            return reasonix.Embeddings([[0.5, 1.0]], reasonix.Usage(3))

    ScriptedProvider("hi").complete("hi")
    Embedder().embed("hi")
    with contextlib.suppress(reasonix.ProtocolError):
        Embedder().embed(["one", "two"])
    points = watched.points()
    assert len(points["gen_ai.client.operation.duration"]) == 3
    assert [p.count for p in points["gen_ai.client.operation.time_to_first_chunk"]] == [1]
    assert sorted(p.sum for p in points["gen_ai.client.token.usage"]) == [3, 3, 5, 10]
    assert watched.spans("embeddings")[0].attributes["gen_ai.embeddings.dimension.count"] == 2


def test_the_trace_goes_on_through_the_broker_and_no_further(watched, server):
    server.play("hi")
    with Broker({"m": server.connect()}, token="t" * 32) as broker:
        reasonix.connect("broker/m", base_url=broker.url, api_key="t" * 32).complete("hi")
    (near,), (far,) = watched.spans("chat m"), eventually(lambda: watched.spans("chat scripted"))
    assert (far.context.trace_id, far.parent.span_id) == (
        near.context.trace_id,
        near.context.span_id,
    )
    assert "traceparent" not in server.requests[0].headers


def test_the_entry_point_turns_it_on_and_off():
    instrumentor, watched = reasonix.otel._Instrumentor(), Watched()
    assert instrumentor.instrumentation_dependencies() == []
    instrumentor.instrument(skip_dep_check=True, tracer_provider=watched.tracers)
    ScriptedProvider("traced").complete("hi")
    assert len(watched.spans()) == 1
    instrumentor.uninstrument()
    ScriptedProvider("not traced").complete("hi")
    assert len(watched.spans()) == 1


def test_without_the_package_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "reasonix.otel.spans", None)
    with pytest.raises(reasonix.ConfigError, match="opentelemetry-api"):
        reasonix.otel.instrument()


def test_a_dropped_turn_has_its_estimate(watched, server):
    server.play(["half", hang()])
    stream = server.connect(price=reasonix.Price(1, 1)).stream("hi")
    next(stream)
    stream.close()
    (span,) = watched.spans()
    assert span.attributes["reasonix.usage.estimated"] and span.attributes["reasonix.usage.cost"]
    assert [point.sum for point in watched.points()["gen_ai.client.token.usage"]] == [5, 1]


def test_the_response_id_is_the_completions_and_a_wrapper_adds_no_span(watched, server):
    chunk = {"id": "chatcmpl-1", "choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}
    server.play(raw(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode()))
    reasonix.Wrapper(server.connect()).complete("hi")
    (span,) = watched.spans()
    assert span.attributes["gen_ai.response.id"] == "chatcmpl-1"


@pytest.mark.parametrize("own", [False, True])
def test_tokens_count_once_through_providers_that_forward(watched, server, own):
    class Forwards(reasonix.Provider):
        def __init__(self, inner):
            self.inner = inner

        def open(self, request, cancel):
            return self.inner.stream(request)

    class Guards(Forwards):
        def open(self, request, cancel):
            self.inner.complete("Is it safe?")
            message = reasonix.Message("assistant", "Yes.")
            yield reasonix.Done(reasonix.Reply(message, "stop", reasonix.Usage(100, 0)))

    server.play(["Hi.", finish(usage=reasonix.Usage(10, 2))])
    Forwards((Guards if own else Forwards)(server.connect())).complete("hi")
    counted = sorted(point.sum for point in watched.points()["gen_ai.client.token.usage"])
    assert counted == ([2, 10, 100] if own else [2, 10]) and len(watched.spans()) == 3


def test_an_sdks_calls_have_spans(watched, server):
    server.play(["Hi.", finish(usage=reasonix.Usage(10, 2))], ["Half", cut()], finish())
    hello = [{"role": "user", "content": "Hello"}]
    asked = {"messages": hello, "stream": True, "stream_options": {"include_usage": True}}
    with openai.OpenAI(base_url=server.url, api_key="k", http_client=reasonix.http_client()) as sdk:
        with watched.tracers.get_tracer("app").start_as_current_span("view") as view:
            list(sdk.chat.completions.create(model="m", temperature=0, **asked))
        with pytest.raises(openai.APIError):
            list(sdk.chat.completions.create(model="m", **asked))
        sdk.embeddings.create(model="e", input="Hello")
    whole, half = watched.spans("chat m")
    assert whole.parent.span_id == view.get_span_context().span_id
    names = ["request.temperature", "usage.output_tokens", "response.finish_reasons"]
    assert [whole.attributes[f"gen_ai.{name}"] for name in names] == [0, 2, ("stop",)]
    assert half.attributes["error.type"] == "StreamInterruptedError"
    assert half.attributes["reasonix.usage.estimated"]
    assert watched.spans("embeddings e")[0].attributes["gen_ai.usage.input_tokens"] > 0
