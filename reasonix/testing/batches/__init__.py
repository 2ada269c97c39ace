"""A scripted batch service: the batch APIs of OpenAI, Anthropic and Gemini, on loopback."""

from .service import ScriptedBatchService

__all__ = ["ScriptedBatchService"]
