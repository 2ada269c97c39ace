"""The agent: the tool loop, typed output, compaction."""

from .agent import Agent
from .tools.context import Context
from .tools.declared import tool

__all__ = ["Agent", "Context", "tool"]
