"""reasonix broker"""

from .command import configure, run

__all__ = ["configure", "run"]
