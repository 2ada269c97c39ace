"""Features that meet. Tests also run these scenes in a process of their own.

The first word of a question says what the server does in mid-answer: "hang", "wait" or go on.
"""

import concurrent.futures
import contextlib
import os
import re
import tempfile
import threading
import uuid

import reasonix
from reasonix import Agent, Cached, Pool, Retry
from reasonix.broker import Broker
from reasonix.testing import ScriptedServer, call, cut, hang, pause, refuse, think

from ..observe import PATIENCE, Seen
from ..sockets import RawServer, pipe, port_of
from .models import DOLLAR

TOKEN = "sk-test-0123456789abcdef"
WHOLE = "The sky is blue."


class Scene(contextlib.ExitStack):
    """The answer is `WHOLE`, and something goes wrong on the way to "The sky is"."""

    def __init__(self):
        super().__init__()
        self.go = threading.Event()
        self.server = self.enter_context(ScriptedServer(self.answer))
        self._pid = os.getpid()

    def rest(self, question):
        waits = {"hang": [hang()], "wait": [pause(self.go)]}.get(question.split()[0], [])
        return [" is", *waits, " blue."]

    def stream(self, question, cancel=None):
        return self.agent.stream(question, cancel=cancel, max_cost=1000)

    def begun(self, question, cancel=None):
        """Return a stream that has recovered, and is in mid-answer."""
        stream, text = self.stream(question, cancel), ""
        while text != "The sky is":
            chunk = next(stream)
            text += chunk.text if isinstance(chunk, reasonix.Text) else ""
        return stream

    def check_requests(self, question, count):
        if os.getpid() == self._pid:  # A forked child does not see the list grow.
            assert len([r for r in self.server.requests if question.encode() in r.body]) == count

    def check_whole(self, seen, text):
        assert (seen.error, seen.text, seen.of(reasonix.Restart)) == (None, text, [])
        result = seen.chunks[-1].result
        assert result.text == WHOLE and result.usage.estimated
        assert result.usage.cost == result.usage.input_tokens + result.usage.output_tokens > 15

    def is_cancelled(self):
        cancel = threading.Event()
        stream = self.begun("hang", cancel)
        cancel.set()
        error = Seen(stream).error
        assert isinstance(error, reasonix.CancelledError) and error.partial.text == "The sky is"
        assert error.usage.cost > 0 and self.server.disconnected.wait(PATIENCE)


def new_question():
    return f"now {uuid.uuid4().hex[:8]}"


class PrefillWithCap(Scene):
    def __init__(self):
        super().__init__()
        model = self.server.connect("llamacpp", price=DOLLAR)
        self.agent = Agent(model, prefill=True, replay=Retry(delay=0))

    def answer(self, request):
        question, *start = request.json["messages"]
        return self.rest(question["content"]) if start else ["The sky", cut()]

    def ends_whole(self):
        question = new_question()
        self.check_whole(Seen(self.stream(question)), WHOLE)
        capped = Seen(self.agent.stream(question, max_cost=6))
        assert isinstance(capped.error, reasonix.CostLimitError) and capped.kinds == ["Text"]
        self.check_requests(question, 2 + 1)


class PoolInBrokerWithReconnect(Scene):
    """One member is down and one is silent. Each stream's link drops at its second word."""

    def __init__(self):
        super().__init__()
        down, silent = (self.enter_context(ScriptedServer(r)) for r in (refuse(503), hang()))
        members = [server.connect(price=DOLLAR) for server in (down, silent, self.server)]
        models = {"fast": Pool(members, hedge=0.01)}
        self._port = port_of(self.enter_context(Broker(models, token=TOKEN)).url)
        self._dropped = set()
        link = self.enter_context(contextlib.closing(RawServer(self._relay)))
        remote = link.connect("broker/fast", api_key=TOKEN, reconnect=PATIENCE)
        self.agent = Agent(self.enter_context(remote), replay=Retry(attempts=1))

    def _relay(self, sock):
        def drops(data):
            found = re.search(rb"<(.*?)>", data)
            if found is None or found[1] in self._dropped:
                return False
            self._dropped.add(found[1])
            return True

        pipe(sock, self._port, cut=drops)

    def answer(self, request):
        question = request.json["messages"][0]["content"]
        return ["The", think(f"<{question}>"), " sky", *self.rest(question)]

    def ends_whole(self):
        question = new_question()
        self.check_whole(Seen(self.stream(question)), WHOLE)
        self.check_requests(question, 1)
        assert question.encode() in self._dropped or os.getpid() != self._pid


class CachedWithTools(Scene):
    """The model calls a tool before it answers. Its first call is cut halfway."""

    def __init__(self):
        super().__init__()
        self._cut, self._looked = set(), []
        path = os.path.join(self.enter_context(tempfile.TemporaryDirectory()), "cache")
        model, options = self.server.connect(price=DOLLAR), {"tools": [self.look]}
        self.agent = Agent(Cached(model, path), replay=Retry(delay=0), **options)
        self.offline = Agent(Cached(model, path, offline=True), **options)

    def look(self, question: str) -> str:
        self._looked.append(question)
        return "blue"

    def answer(self, request):
        first, *later = request.json["messages"]
        question = first["content"]
        if later:
            return ["The sky", *self.rest(question)]
        if question in self._cut:
            return call("look", {"question": question})
        self._cut.add(question)
        return [call("look", '{"question": "'), cut()]

    def check_whole(self, seen, text):
        assert (seen.error, seen.text, seen.chunks[-1].result.text) == (None, text, WHOLE)

    def ends_whole(self):
        question = new_question()
        first = Seen(self.stream(question))
        self.check_whole(first, WHOLE)
        assert len(first.of(reasonix.Restart)) == 1
        for agent in self.agent, self.offline:
            again = agent.run(question)
            assert (again.messages, again.usage.cost) == (first.chunks[-1].result.messages, 0)
        assert self._looked.count(question) == 3
        self.check_requests(question, 3)

    def is_cancelled(self):
        super().is_cancelled()
        kept = Seen(self.offline.stream("hang"))
        assert kept.calls and not kept.text and isinstance(kept.error, reasonix.ConfigError)


SCENES = {
    "prefill with a cap": PrefillWithCap,
    "a pool in a broker with reconnect": PoolInBrokerWithReconnect,
    "a cache with tools": CachedWithTools,
}


def forked(name):
    with SCENES[name]() as scene:
        stream = scene.begun("wait")
        if (pid := os.fork()) == 0:
            try:
                assert isinstance(Seen(stream).error, reasonix.ConfigError)
                scene.ends_whole()
                print("child", flush=True)
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        scene.go.set()
        scene.check_whole(Seen(stream), " blue.")
        print("parent")


def at_once(name):
    with SCENES[name]() as scene, concurrent.futures.ThreadPoolExecutor(10) as threads:
        for ending in [threads.submit(scene.ends_whole) for _ in range(10)]:
            ending.result()
        scene.is_cancelled()
        print("done")
