"""Stories that tests run in their own process too. A question names what the server does."""

import concurrent.futures
import contextlib
import itertools
import os
import threading

import reasonix
from reasonix import Agent, Pool, Retry
from reasonix.broker import Broker
from reasonix.testing import ScriptedServer, cut, hang, pause, refuse

from ..observe import PATIENCE, Seen
from ..sockets import RawServer, pipe, port_of
from .models import DOLLAR

TOKEN = "sk-test-0123456789abcdef"


class Scene:
    """The answer is "The sky is blue.", and something goes wrong after "The sky"."""

    def __init__(self, stack):
        self.go = threading.Event()
        self.server = stack.enter_context(ScriptedServer(self.answer))

    def rest(self, question):
        waits = {"hang": [hang()], "wait": [pause(self.go)]}.get(question.split()[0], [])
        return [" is", *waits, " blue."]

    def begun(self, question, cancel=None):
        """Return a stream that has recovered, and is in mid-answer."""
        stream, text = self.stream(question, cancel), ""
        while text != "The sky is":
            text += next(stream).text
        return stream

    def ends_whole(self, question="now"):
        self.check_whole(Seen(self.stream(question, None)), "The sky is blue.")

    def check_whole(self, seen, text):
        assert (seen.error, seen.text, seen.of(reasonix.Restart)) == (None, text, [])
        result = seen.chunks[-1].result
        assert result.text == "The sky is blue." and result.usage.estimated
        assert result.usage.cost == result.usage.input_tokens + result.usage.output_tokens > 15

    def is_cancelled(self):
        cancel = threading.Event()
        stream = self.begun("hang", cancel)
        cancel.set()
        error = Seen(stream).error
        assert isinstance(error, reasonix.CancelledError) and error.partial.text == "The sky is"
        assert error.usage.cost > 0 and self.server.disconnected.wait(PATIENCE)


class PrefillWithCap(Scene):
    def __init__(self, stack):
        super().__init__(stack)
        model = self.server.connect("llamacpp", price=DOLLAR)
        self.agent = Agent(model, prefill=True, replay=Retry(delay=0))

    def answer(self, request):
        question, *start = request.json["messages"]
        return self.rest(question["content"]) if start else ["The sky", cut()]

    def stream(self, question, cancel):
        return self.agent.stream(question, cancel=cancel, max_cost=100)

    def ends_whole(self, question="now"):
        super().ends_whole(question)
        capped = Seen(self.agent.stream(question, max_cost=6))
        assert isinstance(capped.error, reasonix.CostLimitError) and capped.text == "The sky"


class PoolInBrokerWithReconnect(Scene):
    """One member is down and one is silent. Each stream's link drops at its second word."""

    def __init__(self, stack):
        super().__init__(stack)
        down, silent = (stack.enter_context(ScriptedServer(r)) for r in (refuse(503), hang()))
        members = [server.connect(price=DOLLAR) for server in (down, silent, self.server)]
        models = {"fast": Pool(members, hedge=0.01)}
        self._port = port_of(stack.enter_context(Broker(models, token=TOKEN)).url)
        self.drops = []
        link = stack.enter_context(contextlib.closing(RawServer(self._relay)))
        remote = link.connect("broker/fast", api_key=TOKEN, reconnect=PATIENCE)
        self.agent = Agent(stack.enter_context(remote), replay=Retry(attempts=1))
        self._numbers = itertools.count()

    def _relay(self, sock):
        first = sock.recv(65536)

        def drops(data):
            if first.startswith(b"POST") and b" sky" in data:
                self.drops.append(data)
                return True
            return False

        pipe(sock, self._port, first, drops)

    def answer(self, request):
        return ["The", " sky", *self.rest(request.json["messages"][0]["content"])]

    def stream(self, question, cancel):
        return self.agent.stream(question, cancel=cancel)

    def ends_whole(self, question="now"):
        question = f"{question} {next(self._numbers)}"
        super().ends_whole(question)
        if os.getpid() == PID:  # A forked child sees neither list grow.
            asked = [r for r in self.server.requests if f'"{question}"'.encode() in r.body]
            assert len(asked) == 1 and self.drops


def story(scene):
    @contextlib.contextmanager
    def staged():
        with contextlib.ExitStack() as stack:
            yield scene(stack)

    return staged


PID = os.getpid()
STORIES = {
    "prefill with a cap": story(PrefillWithCap),
    "a pool in a broker with reconnect": story(PoolInBrokerWithReconnect),
}


def forked(name):
    with STORIES[name]() as scene:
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
    with STORIES[name]() as scene, concurrent.futures.ThreadPoolExecutor(10) as threads:
        list(threads.map(scene.ends_whole, ["now"] * 10))
        scene.is_cancelled()
        print("done")
