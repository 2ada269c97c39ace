"""A link to a server on loopback, which drops when it is told to."""

from __future__ import annotations

import contextlib
import select
import socket
import socketserver
import threading

from ...transport.body import PIECE


class FlakyLink(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, url: str) -> None:
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.target = ("127.0.0.1", int(url.rpartition(":")[2]))
        self.clients: list[socket.socket] = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def drop(self) -> None:
        while self.clients:
            with contextlib.suppress(OSError):
                self.clients.pop().shutdown(socket.SHUT_RDWR)

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
        self.drop()
        self.server_close()


class _Forwarder(socketserver.BaseRequestHandler):
    server: FlakyLink

    def handle(self) -> None:
        near = self.request
        self.server.clients.append(near)
        with contextlib.suppress(OSError), socket.create_connection(self.server.target) as far:
            while True:
                source = select.select([near, far], [], [])[0][0]
                if not (data := source.recv(PIECE)):
                    return
                (far if source is near else near).sendall(data)
