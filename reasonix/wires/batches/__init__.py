"""The vendors' batch APIs, without I/O: a job's rows, its status and its results."""

from .values import Answer, Listed, Status

__all__ = ["Answer", "Listed", "Status"]
