"""Claude on Vertex: Messages, with the model in the path and the version in the body."""

from __future__ import annotations

import attrs

from ..request import Request
from . import anthropic
from .wire import Json, Target

#: The counterpart of the version that the Messages wire speaks.
VERSION = "vertex-2023-10-16"


def _build(request: Request, target: Target) -> Json:
    body = anthropic.WIRE.build(request, target)
    del body["model"]
    return {"anthropic_version": VERSION, **body}


CLAUDE = attrs.evolve(
    anthropic.WIRE,
    variant="vertex-claude",
    path="/models/{model}:streamRawPredict",
    build=_build,
    key_header="x-goog-api-key",
    headers={},
    models=None,
)
