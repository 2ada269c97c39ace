"""Runs between two processes, on each store: a chunk's delay, a stop's, and the cost of silence."""

import contextlib
import json
import multiprocessing
import os
import random
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
import urllib.request

from .harness import missed, report, serving

TALKING, CHUNKS, RATE = 10, 250, 50
SILENT, SECONDS = 200, 5


def worker(store, url, pipe):
    """The process that runs the runs. The monotonic clock is the same in both."""
    import reasonix
    from reasonix.web import Runs

    provider, go = reasonix.connect("openai/m", base_url=url), threading.Event()

    def talk(cancel):
        go.wait()
        for _ in range(CHUNKS):
            time.sleep(random.uniform(0, 2 / RATE))
            yield reasonix.Text(str(time.monotonic()))
        yield reasonix.Done(reasonix.Reply(reasonix.Message("assistant")))

    def silent(word):
        script = json.dumps({"word": word, "end": "hang"})
        return runs.start(lambda cancel: provider.stream(script, cancel=cancel))

    with Runs(store) as runs:
        pipe.send([runs.start(talk) for _ in range(TALKING)])
        pipe.recv()
        go.set()
        pipe.send({word: silent(word) for word in pipe.recv()})
        pipe.recv()


def cpu_seconds(pid):
    """Of every thread, in the kernel too."""
    with open(f"/proc/{pid}/stat") as stat:
        ticks = sum(map(int, stat.read().rpartition(")")[2].split()[11:13]))
    return ticks / os.sysconf("SC_CLK_TCK")


def on_threads(function, items):
    threads = [threading.Thread(target=function, args=(item,)) for item in items]
    for thread in threads:
        thread.start()
    return threads


def chunk_delays(runs, pipe):
    delays = []

    def follow(chunks):
        texts = (chunk.text for chunk in chunks if hasattr(chunk, "text"))
        delays.extend(time.monotonic() - float(text) for text in texts)

    followers = on_threads(follow, [runs.follow(run) for run in pipe.recv()])
    pipe.send("go")
    for thread in followers:
        thread.join()
    assert len(delays) == TALKING * CHUNKS
    return delays


def silence_and_stops(runs, pipe, url, pids):
    """Return each process's share of a core while all are silent, and then each stop's delay."""
    pipe.send([f"{time.monotonic()} {number}" for number in range(SILENT)])
    ids = pipe.recv()
    for run in ids.values():
        next(runs.follow(run))
    followers = on_threads(list, [runs.sse(run) for run in ids.values()])
    time.sleep(1)
    before = [cpu_seconds(pid) for pid in pids]
    time.sleep(SECONDS)
    shares = [(cpu_seconds(pid) - was) / SECONDS * 100 for pid, was in zip(pids, before)]
    stopped = {}
    for word, run in ids.items():
        stopped[word] = time.monotonic()
        runs.stop(run)
        time.sleep(random.uniform(0.01, 0.03))
    for thread in followers:
        thread.join()
    with urllib.request.urlopen(f"{url}/closed") as response:
        closed = json.load(response)
    return shares, [closed[word] - at for word, at in stopped.items()]


def report_delays(measure, seconds, target):
    delays = sorted(delay * 1000 for delay in seconds)
    p99 = delays[len(delays) * 99 // 100]
    figures = f"median {statistics.median(delays):.1f} ms, p99 {p99:.1f} ms, most {delays[-1]:.1f}"
    report(measure, f"{figures} ms", p99, target)


def measure(name, store, url, server=None):
    from reasonix.web import Runs

    spawn = multiprocessing.get_context("spawn")
    pipe, theirs = spawn.Pipe()
    process = spawn.Process(target=worker, args=(store, url, theirs), daemon=True)
    process.start()
    theirs.close()
    pids = {"runs": process.pid, "followers": os.getpid()}
    if server is not None:
        pids["server"] = server.pid
    with Runs(store) as runs:
        delays = chunk_delays(runs, pipe)
        shares, stops = silence_and_stops(runs, pipe, url, list(pids.values()))
    pipe.send("end")
    process.join()
    report_delays(f"{name}: chunk to a follower in another process, {TALKING} runs", delays, 50)
    report_delays(f"{name}: stop() in another process to socket closed", stops, 100)
    parts = ", ".join(f"{part} {share:.1f}" for part, share in zip(pids, shares))
    figures = f"{sum(shares):.1f}% of a core ({parts})"
    report(f"{name}: {SILENT} silent runs with followers", figures, sum(shares), 5)


@contextlib.contextmanager
def redis(program, folder):
    command = [program, "--bind", "127.0.0.1", "--dir", folder, "--save", "", "--port"]
    with serving(*command, stdout=subprocess.DEVNULL) as (url, server):
        yield url.replace("http", "redis"), server


def run(url):
    with tempfile.TemporaryDirectory() as folder:
        measure("SQLite", f"{folder}/runs", url)
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        if program is None:
            missed.append("runs on Redis, which is not installed")
            return
        with redis(program, folder) as (store, server):
            measure("Redis", store, url, server)
