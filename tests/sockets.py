"""Servers on loopback for faults below the level of reasonix.testing."""

import contextlib
import glob
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading

import pytest

import reasonix

from .observe import eventually

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
DONE = b"data: [DONE]\n\n"


def delta(finish=None, **fields):
    choice = {"index": 0, "delta": fields, "finish_reason": finish}
    return b"data: %b\n\n" % json.dumps({"choices": [choice]}).encode()


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def read_request(sock):
    data = b""
    while b"\r\n\r\n" not in data:
        more = sock.recv(65536)
        if not more:
            raise ConnectionError
        data += more
    head, _, body = data.partition(b"\r\n\r\n")
    length = re.search(rb"(?i)content-length: (\d+)", head)
    while length and len(body) < int(length[1]) and (more := sock.recv(65536)):
        body += more
    return head, body


def until_closed(sock):
    with contextlib.suppress(OSError):
        while sock.recv(65536):
            pass


def answers(*pieces, hang=False):
    """Return a handler that reads a request, sends `pieces`, and closes or hangs."""

    def handler(sock):
        read_request(sock)
        for piece in pieces:
            sock.sendall(piece)
        if hang:
            until_closed(sock)

    return handler


class RawServer:
    """Connection n goes to handler n; the last repeats. `ended` is set when a handler ends."""

    def __init__(self, *handlers):
        self._handlers = handlers
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self.connections = []
        self.accepted, self.ended = threading.Event(), threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def connect(self, ref="openai/m", **options):
        options = {"base_url": self.url, "retry": reasonix.Retry(delay=0), **options}
        return reasonix.connect(ref, **options)

    def close(self):
        self._closed = True
        socket.create_connection(("127.0.0.1", self.port)).close()
        self._thread.join()
        self._listener.close()
        for sock in self.connections:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        while not self._closed:
            try:
                sock, _ = self._listener.accept()
            except OSError:  # Outside Linux, a connection that was reset while it waited.
                continue
            if self._closed:
                sock.close()
                return
            handler = self._handlers[min(len(self.connections), len(self._handlers) - 1)]
            self.connections.append(sock)
            self.accepted.set()
            threading.Thread(target=self._serve, args=(handler, sock), daemon=True).start()

    def _serve(self, handler, sock):
        with sock, contextlib.suppress(OSError):
            handler(sock)
        self.ended.set()


def pipe(client, port, first=b"", cut=lambda data: False):
    """Pass bytes both ways until a side closes, or `cut` is true of what the server sent."""
    with socket.create_connection(("127.0.0.1", port)) as upstream:
        upstream.sendall(first)
        while True:
            for source in select.select([client, upstream], [], [])[0]:
                data = source.recv(65536)
                if not data or (source is upstream and cut(data)):
                    return
                (upstream if source is client else client).sendall(data)


def proxy_to(port, heads):
    """Return an HTTP proxy's handler, which sends everything to `port` on loopback."""

    def handler(sock):
        head, body = read_request(sock)
        heads.append(head)
        if head.startswith(b"CONNECT"):
            sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            pipe(sock, port)
        else:
            pipe(sock, port, head + b"\r\n\r\n" + body)

    return handler


def port_of(url):
    return int(re.search(r":(\d+)", url)[1])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def is_listening(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


def program(*names):
    """Return the path of a program. Without it a test is skipped, but fails in CI."""
    path = os.pathsep.join(
        [os.environ["PATH"], "/usr/sbin", *glob.glob("/usr/lib/postgresql/*/bin")]
    )
    found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
    return found


@contextlib.contextmanager
def running(*command, port=None, **options):
    process = subprocess.Popen([str(part) for part in command], **options)
    try:
        if port:
            eventually(lambda: is_listening(port) or process.poll() is not None)
            assert process.poll() is None, f"{command[0]} did not start"
        yield process
    finally:
        process.terminate()
        try:
            process.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextlib.contextmanager
def redis_server(folder, port=None):
    port = port or free_port()
    options = ["--bind", "127.0.0.1", "--port", port, "--dir", folder, "--save", ""]
    server = program("redis-server", "valkey-server")
    with running(server, *options, port=port, stdout=subprocess.DEVNULL) as process:
        yield f"redis://127.0.0.1:{port}/0", process


class PostgresServer:
    """A real PostgreSQL, with its data in `folder`. Root runs it as another user."""

    def __init__(self, folder):
        self.port, self._folder, self._process = free_port(), folder, None
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self._options = {"cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        initdb = program("initdb")
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            shutil.chown(folder, "nobody")
            self._options["user"] = "nobody"
        words = ["-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run([initdb, *words], check=True, **self._options)

    def start(self):
        words = ["-D", "data", "-F", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self._process = subprocess.Popen([program("postgres"), *words], **self._options)
        ready = [program("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        eventually(lambda: self._process.poll() is not None or not subprocess.call(ready))
        assert self._process.poll() is None, "PostgreSQL did not start"

    def stop(self):
        if self._process is not None:
            self._process.send_signal(signal.SIGINT)  # It does not wait for its clients.
            self._process.wait()


@contextlib.contextmanager
def postgres():
    """Yield a `PostgresServer` that is running."""
    with tempfile.TemporaryDirectory() as folder:
        server = PostgresServer(folder)
        try:
            server.start()
            yield server
        finally:
            server.stop()


@contextlib.contextmanager
def postgres_server(folder=None):
    with postgres() as server:
        yield server.url
