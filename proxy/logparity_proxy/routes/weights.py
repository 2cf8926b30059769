"""Has the engine load a checkpoint while it serves. The route is SGLang's, which trainers know."""

import secrets
from pathlib import Path
from typing import Annotated

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from logparity_contract.errors import InvalidRequest
from logparity_contract.requests import Shape
from logparity_proxy.web.context import context_of
from logparity_proxy.web.responses import JsonResponse


class _UpdateRequest(Shape):
    model_path: Annotated[str, Field(max_length=4096)]
    weight_version: Annotated[str, Field(min_length=1, max_length=256, coerce_numbers_to_str=True)] = Field(
        default_factory=lambda: secrets.token_hex(8)
    )


async def update(checkpoints: Path, request: Request) -> Response:
    context = context_of(request)
    asked = await context.parse(_UpdateRequest.from_json)
    folder = _checkpoint(asked.model_path, checkpoints)
    await context.models.model(None, context.caller)
    await context.models.backend_for(context.caller).load_weights(folder, asked.weight_version)
    return JsonResponse({"success": True, "message": "The weights are loaded.", "weight_version": asked.weight_version})


def _checkpoint(named: str, checkpoints: Path) -> Path:
    """One error serves for all, so that it shows nothing of the files outside."""
    try:
        folder = (checkpoints / named).resolve()
        if folder.is_relative_to(checkpoints.resolve()) and folder.is_dir():
            return folder
    except (OSError, ValueError, RuntimeError):  # too long, with a null byte, or a loop of links
        pass
    raise InvalidRequest("model_path", "is no folder inside --checkpoints")
