"""`/generate` and `/model_info`: SGLang's native API, as its client and trainers use it."""

from contextlib import aclosing
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from logparity_contract import paths
from logparity_contract.clauses import Clause, Repair
from logparity_contract.entries import Json
from logparity_contract.offload import offload
from logparity_contract.requests import CompletionRequest
from logparity_proxy.generation import pipeline, prompts
from logparity_proxy.generation.fanout import collect, interleave
from logparity_proxy.planning import unverified
from logparity_proxy.planning.memory import cost_of_entries
from logparity_proxy.planning.planner import plan_choices
from logparity_proxy.routes import native as servers_own
from logparity_proxy.routes.closing import inexact_field
from logparity_proxy.routes.relaying import relayed
from logparity_proxy.routes.sglang.rendering import Result
from logparity_proxy.routes.sglang.request import GenerateRequest
from logparity_proxy.routes.sglang.selecting import SentPrompts, select
from logparity_proxy.web import pieces
from logparity_proxy.web.context import RequestContext, context_of
from logparity_proxy.web.responses import Batches, EventStream, JsonResponse, plan_headers, written_response


async def model_info(request: Request) -> Response:
    """The client picks its chat template by this name, so it is not the served alias."""
    context = context_of(request)
    model = await context.models.model(None, context.caller)
    origin = model.origin or context.caller.model
    return JsonResponse({"model_path": origin, "tokenizer_path": origin, "is_generation": True})


async def generate(request: Request) -> Response:
    context = context_of(request)
    document, caller = await context.parse(dict), context.caller
    if "inputs" in document and document.keys().isdisjoint(("text", "input_ids")):  # TGI's route of this name
        return await servers_own.answer(request)
    if not context.policy.pins_sampling and (response := await relayed(paths.GENERATE, document, _validate, context)):
        return response
    native = await offload(4 * len(context.body), GenerateRequest.from_json, document)
    model = await context.models.model(None, caller)
    profile, own_route = model.profile, model.profile.routes.generate
    asked = await offload(4 * len(context.body), partial(native.as_completion, is_on_sglang=own_route is not None))
    if asked.max_tokens == 0 and (selected := await _select(native, request.app.state.sent_prompts, context)):
        return JsonResponse([result | inexact_field(caller) for result in selected])
    repairs: tuple[Repair, ...] = ()
    if native.chosen:
        model.vocabulary.check(native.chosen, "token_ids_logprob")
        repairs = plan_choices(profile, context.policy, caller, clause=Clause.V9, param="token_ids_logprob")

    # This API always gives ids. So do we, wherever asking for them could not get a request refused.
    are_at_hand = native.return_logprob or (profile.routes.streams_entries and not profile.sampler.garbles_drafts)
    asked.return_token_ids = context.policy.returns_ids or bool(profile.tokens.gives_ids and are_at_hand)
    prepared = await pipeline.prepare(asked, context)
    headers = plan_headers(prepared.plan.mode, (*prepared.plan.repairs, *repairs))
    results = [Result(native, prepared) for _ in range(asked.sequences)]
    if native.stream:
        events = _events(results, prepared, in_increments=bool(own_route and own_route.has_increments))
        return await EventStream.open(events, headers)
    for result, chunk in zip(results, await collect(pipeline.choices(prepared)), strict=True):
        await result.add(chunk)
    shown = pieces.array_of(results, lambda run: [result.show() for result in run], 1)
    return written_response(pieces.write(shown if asked.n > 1 or native.is_batch else shown[0]), headers)


def _validate(document: Json) -> CompletionRequest:
    return GenerateRequest.from_json(document).as_completion(is_on_sglang=True)


async def _select(native: GenerateRequest, sent: SentPrompts, context: RequestContext) -> list[Json] | None:
    """None unless this call, which generates nothing, is the second of a `select`."""
    watch = await context.models.watch(None, context.caller)
    if isinstance(native.text, str):
        sent.remember(native.text, context.caller)
    if not native.may_be_select or native.logprob_start_len is None:
        return None
    model = await unverified.model_for_scoring(watch, context.caller)
    await prompts.check_text(max(native.text, key=len), model, context.caller, "text")
    return await select(native.text, native.logprob_start_len, sent, model, context)


async def _events(results: list[Result], prepared: pipeline.Prepared, *, in_increments: bool) -> Batches:
    """Each event has the ids and values of its text, which is all the text so far unless the server's is not."""
    async with aclosing(interleave(pipeline.choices(prepared, in_slices=True))) as arrivals:
        async for index, chunk in arrivals:
            await prepared.caller.memory.use(cost_of_entries(len(chunk.entries), prepared.request.alternatives))
            await results[index].add(chunk)
            if chunk.entries or chunk.text or chunk.message or chunk.finish:
                shown = results[index].take() if in_increments else results[index].show()
                written = pieces.write(shown | {"index": index} if len(results) > 1 else shown)
                yield [written] if isinstance(written, bytes) else written
