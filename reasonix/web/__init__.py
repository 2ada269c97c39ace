"""Answers that outlive a connection, and their encodings for browsers."""

from .errors import StoreError, UnknownRunError
from .runs import Runs

__all__ = ["Runs", "StoreError", "UnknownRunError"]
