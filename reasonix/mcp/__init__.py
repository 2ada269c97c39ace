"""A blocking client for the tools of MCP servers, on stdio and streamable HTTP."""

from .server import Server, connect

__all__ = ["Server", "connect"]
