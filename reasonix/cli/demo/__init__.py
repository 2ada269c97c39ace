"""reasonix demo"""

from .scenes import configure, run

__all__ = ["configure", "run"]
