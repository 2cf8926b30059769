"""What the proxy says of itself and of the models behind it."""

import importlib.metadata
import time
from contextlib import suppress
from dataclasses import asdict

from starlette.requests import Request
from starlette.responses import Response

from logparity_contract.backend import Model
from logparity_contract.entries import Json
from logparity_contract.errors import NoTokenizer
from logparity_proxy.config import Policy
from logparity_proxy.planning.capabilities import find_capabilities
from logparity_proxy.planning.summary import in_sentences
from logparity_proxy.routes import passthrough
from logparity_proxy.web.context import context_of
from logparity_proxy.web.responses import JsonResponse

_CAPABILITIES_VERSION = 1


async def health(request: Request) -> Response:
    request.app.state.readiness.require_alive()
    return JsonResponse({"status": "ok"})


async def readiness(request: Request) -> Response:
    request.app.state.readiness.require_alive()
    request.app.state.readiness.require_ready()
    return JsonResponse({"status": "ready"})


async def servers_health(request: Request) -> Response:
    """Readiness, in llama.cpp's words."""
    await readiness(request)
    return JsonResponse({"status": "ok"})


async def version(request: Request) -> Response:
    if request.app.state.forward is None:
        return JsonResponse({"version": importlib.metadata.version("logparity")})
    return await passthrough.untouched(request)


async def metrics(request: Request) -> Response:
    return Response(request.app.state.metrics.as_text(), media_type="text/plain; version=0.0.4")


async def list_models(request: Request) -> Response:
    context = context_of(request)
    served = await context.models.refresh(context.caller)
    aliases = context.models.source.aliases
    listings = [info.listing for info in served if info.name not in aliases]
    listings += [
        info.listing | {"id": name} for name in aliases if (info := context.models.known(name, context.caller))
    ]
    return JsonResponse({"object": "list", "data": listings, "models": list(map(_for_typesafe, listings))})


def _for_typesafe(listing: Json) -> Json:
    """Its clients need a date, and the only one that a server gives is `created`."""
    created = listing.get("created")
    day = time.gmtime(created if isinstance(created, int) and 0 <= created < 2**35 else 0)
    return {"name": listing.get("id"), "description": "", "release_date": time.strftime("%Y-%m-%d", day)}


async def one_model(request: Request) -> Response:
    context = context_of(request)
    name = request.path_params["name"]
    info = await context.models.info(name, context.caller)
    return JsonResponse(info.listing | {"id": name} if name in context.models.source.aliases else info.listing)


async def capabilities(request: Request) -> Response:
    """Lists the models that have been probed, since a probe may load one. `?model=` probes and lists just that."""
    context, asked = context_of(request), request.query_params.get("model")
    served = await context.models.refresh(context.caller)
    if asked:
        model = await context.models.model(asked, context.caller)
        return JsonResponse({"version": _CAPABILITIES_VERSION, "models": [_describe(asked, model, context.policy)]})

    with suppress(NoTokenizer):
        await context.models.model(None, context.caller)
    described, lacking = [], []
    for info in served:
        if watch := context.models.probed(info.name, context.caller):
            described.append(_describe(info.name, watch.model, context.policy))
        elif problem := context.models.lacks_tokenizer(info.name, context.caller):
            lacking.append({"id": info.name, "problem": problem})
    document = {"version": _CAPABILITIES_VERSION, "models": described}
    return JsonResponse(document | {"without_tokenizer": lacking} if lacking else document)


def _describe(name: str, model: Model, policy: Policy) -> Json:
    profile = model.profile
    clauses = find_capabilities(profile, policy)
    return {
        "id": name,
        "backend": profile.backend,
        "backend_version": profile.version,
        **({"fallback": profile.notes.fallback} if profile.notes.fallback else {}),
        **({} if profile.notes.invariant is None else {"invariant": profile.notes.invariant}),
        **({"variance": profile.notes.variance} if profile.notes.variance else {}),
        "context_length": profile.context_length,
        "vocabulary_size": model.vocabulary.size,
        "summary": in_sentences(profile, clauses),
        "clauses": {clause.value: asdict(found) for clause, found in clauses.items()},
    }
