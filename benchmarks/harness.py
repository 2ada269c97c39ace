"""Processes to measure, and the report."""

import contextlib
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import time

TOKEN = "sk-benchmark-0123456789"
ROUNDS = 5

missed = []

# Else litellm fetches its price list as it is imported.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"

_, _hard = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (min(_hard, 16384), _hard))


@contextlib.contextmanager
def serving(*command, **options):
    """Run a server, with a free port as its last argument. Yields its URL and its process."""
    with socket.create_server(("127.0.0.1", 0)) as sock:
        port = sock.getsockname()[1]
    process = subprocess.Popen([*command, str(port)], **options)
    try:
        while True:
            with socket.socket() as sock:
                if sock.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert process.poll() is None, f"{command} did not start"
            time.sleep(0.05)
        yield f"http://127.0.0.1:{port}", process
    finally:
        process.terminate()
        process.wait()


@contextlib.contextmanager
def vendor():
    with serving(sys.executable, "-m", "benchmarks.vendor") as (url, _):
        yield url


def in_process(function, *args):
    """Return the result of a module's function, run in a fresh interpreter."""
    code = f"import json, {function.__module__} as m\n"
    code += f"print(json.dumps(m.{function.__name__}(*{args})))"
    output = subprocess.check_output([sys.executable, "-c", code])
    return json.loads(output.splitlines()[-1])  # litellm prints advice of its own.


def in_turns(function, clients, *args, rounds=ROUNDS):
    """Measure the clients in turn, so that a slow minute costs them all alike. A row a round."""
    return [[in_process(function, client, *args) for client in clients] for _ in range(rounds)]


def medians(runs):
    return [statistics.median(column) for column in zip(*runs)]


def peak_megabytes(pid="self"):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def report(measure, figures, value=None, at_most=None):
    verdict = ""
    if at_most is not None:
        verdict = f"  [{value:.3g}, target {at_most:g}: {'ok' if value <= at_most else 'MISSED'}]"
        missed.extend([measure] if value > at_most else [])
    print(f"{measure}: {figures}{verdict}", flush=True)
