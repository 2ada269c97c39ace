"""A link to a broker that fails on cue."""

import select
import socket
import struct
import sys

from ..sockets import until_closed

#: As SO_LINGER, this makes a close a reset.
_NO_LINGER = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)


def link(port, after=None, how="reset", direction="down"):
    """Return a RawServer's handler that fails once `after` bytes have gone in that direction.

    It fails by "reset", by "close", or by falling "silent" with both its sockets open.
    """

    def handler(near):
        left = 2**40 if after is None else after
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with socket.create_connection(("127.0.0.1", port)) as far:
            far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            counted = far if direction == "down" else near
            while True:
                source = select.select([near, far], [], [])[0][0]
                data = source.recv(65536)
                if not data:
                    return
                if source is counted:
                    data = data[:left]
                    left -= len(data)
                (far if source is near else near).sendall(data)
                if source is counted and not left:
                    break
            if how == "silent":
                until_closed(near)
                until_closed(far)
            elif how == "reset":
                near.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)

    return handler
