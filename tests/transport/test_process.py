"""Calls at awkward moments of a process's life, and beside vcrpy. Each needs a fresh process."""

import subprocess
import sys

import pytest

from reasonix.testing import hang

from ..observe import PATIENCE

START = """
import os, signal, sys, reasonix
model = reasonix.connect("openai/m", base_url=sys.argv[1])
ask = lambda: print(model.complete("hi").text)
"""


def run(code, server, *more):
    command = [sys.executable, "-c", START + code, server.url, *map(str, more)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3 * PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


SIGNAL = """
class Finder:
    def find_spec(self, name, path, target=None):
        if name == "requests.adapters":
            os.kill(os.getpid(), signal.SIGUSR1)
sys.meta_path.insert(0, Finder())
signal.signal(signal.SIGUSR1, lambda *_: ask())
ask()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_signal_handler_may_call_during_the_first_request(server):
    server.play("hi")
    assert run(SIGNAL, server) == ["hi", "hi"]


AT_EXIT = """
class Late:
    def __init__(self):
        self.stream, self.model = model.stream("hi"), model
        self.write, self.error = os.write, reasonix.ReasonixError
    def __del__(self):
        for work in (lambda: self.model.complete("hi"), lambda: list(self.stream)):
            try:
                work()
            except self.error as error:
                self.write(1, type(error).__name__.encode() + b" ")
late = Late()
late.cycle = late
del late
__import__('gc').set_threshold(0)
"""


def test_a_call_from_a_finalizer_at_exit_raises_at_once(server):
    server.play(["half", hang()])
    assert run(AT_EXIT, server) == ["ConnectError", "StreamInterruptedError"]


NO_DESCRIPTORS = """
import resource
for _ in range(2):
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, before[1]))
    try:
        ask()
    except reasonix.ConnectError as error:
        print(reasonix.errors.is_shortage(error))
    resource.setrlimit(resource.RLIMIT_NOFILE, before)
    ask()
    model.close()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs limits")
@pytest.mark.parametrize("call", ["complete", "embed", "count_tokens"])
def test_a_request_without_descriptors_raises_our_error_and_the_next_works(server, call):
    server.play("hi")
    ask = f"""
model = reasonix.connect("gemini/m", base_url=sys.argv[1])
ask = lambda: print(bool(model.{call}("hi")))"""
    assert run(ask + NO_DESCRIPTORS, server) == ["True"] * 4


CASSETTE = """
import vcr
def in_cassette():
    with vcr.use_cassette(sys.argv[2]):
        ask()
"""


@pytest.mark.parametrize(
    "steps, texts",
    [
        ("ask(); in_cassette(); in_cassette(); ask()", ["1", "2", "2", "3"]),
        ("in_cassette(); ask(); in_cassette(); ask()", ["1", "2", "1", "3"]),
    ],
)
def test_vcrpy_sees_the_calls_inside_a_cassette_and_no_others(server, tmp_path, steps, texts):
    pytest.importorskip("vcr")
    server.play("1", "2", "3", "never")
    assert run(CASSETTE + steps, server, tmp_path / "cassette.yaml") == texts


IMPORTS = """
from reasonix.imports import importing
class Finder:
    def find_spec(self, name, path, target=None):
        if not (importing._is_owned() or name in sys.builtin_module_names):
            print(name)
sys.meta_path.insert(0, Finder())
model.catalog = "openai"
reasonix.Agent(model).run("hi")
"""


def test_a_first_request_imports_nothing_that_a_fork_could_interrupt(server):
    server.play("hi")
    assert run(IMPORTS, server) == []


FORK_IN_AN_IMPORT = """
from reasonix.imports import importing
import logging, os, threading

inside, forking = threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)

def late_import():
    with importing:
        inside.set()
        forking.wait()
        logging.getLogger("as.urllib3.does")

threading.Thread(target=late_import).start()
inside.wait()
if not (child := os.fork()):
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""


def test_a_fork_that_waits_for_an_import_does_not_keep_it_from_logging():
    subprocess.run([sys.executable, "-Wignore", "-c", FORK_IN_AN_IMPORT], check=True, timeout=60)


BUSY_POOL = """
import gc, queue, warnings
warnings.simplefilter("ignore", DeprecationWarning)  # About a fork among threads.
ask()
pools = [each for each in gc.get_objects() if isinstance(each, queue.LifoQueue)]
pools[0].mutex.acquire()  # As another thread has it, while it takes a connection.
sys.stdout.flush()
if not (child := os.fork()):
    signal.alarm(int(sys.argv[2]))
    sys.exit()
pools[0].mutex.release()
print(os.waitpid(child, 0)[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_child_exits_though_the_pool_of_connections_was_locked_at_the_fork(server):
    server.play("hi")
    assert run(BUSY_POOL, server, PATIENCE) == ["hi", "0"]
