"""The broker's client. `rejoin` and what it imports are loaded only for ``reconnect``."""

from .provider import RemoteProvider

__all__ = ["RemoteProvider"]  # The first release's pickles name it here.
