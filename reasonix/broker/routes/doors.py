"""The doors, by their paths below ``/v1``."""

from __future__ import annotations

from .chat import ChatRoute
from .embeddings import EmbeddingsRoute
from .messages import CountTokensRoute, MessagesRoute
from .responses import ResponsesRoute
from .route import Route

DOORS: dict[str, type[Route]] = {
    "/chat/completions": ChatRoute,
    "/messages": MessagesRoute,
    "/messages/count_tokens": CountTokensRoute,
    "/responses": ResponsesRoute,
    "/embeddings": EmbeddingsRoute,
}
