"""reasonix batch"""

from .command import configure, run

__all__ = ["configure", "run"]
