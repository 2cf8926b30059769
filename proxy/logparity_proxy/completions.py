"""The two generating routes: parse, plan, then relay or generate."""

from collections.abc import Sequence

import orjson

from logparity_contract.backend import Caller, Model
from logparity_contract.errors import ApiError
from logparity_contract.influences import IDENTITY_FIELDS
from logparity_contract.prompt import Prompt
from logparity_contract.rendering import ChatRenderer, ChoiceRenderer, CompletionRenderer
from logparity_contract.requests import ChatRequest, CompletionRequest, GenerationRequest, parse_body
from logparity_proxy import budget, inputs
from logparity_proxy.catalog import Catalog
from logparity_proxy.generation import Generation
from logparity_proxy.planning import Plan, Route, make_plan
from logparity_proxy.policy import Policy
from logparity_proxy.replies import Reply
from logparity_proxy.web import Answer, Call, EventStream

CHAT_PATH = "/v1/chat/completions"
COMPLETIONS_PATH = "/v1/completions"


class Completions:
    def __init__(self, catalog: Catalog, policy: Policy) -> None:
        self._catalog = catalog
        self._policy = policy

    async def chat(self, call: Call) -> Answer:
        return await self._serve(ChatRequest.from_json(parse_body(call.content)), call)

    async def legacy(self, call: Call) -> Answer:
        return await self._serve(CompletionRequest.from_json(parse_body(call.content)), call)

    async def _serve(self, request: GenerationRequest, call: Call) -> Answer:
        caller = self._policy.caller(call.authorization)
        model = await self._catalog.model(request.model, caller)
        inputs.check_listed_ids(request, model)
        plan = make_plan(request, await inputs.read_bias(request, model, caller), model.profile, self._policy)
        for miss in plan.misses:
            caller.miss(miss)
        caller.identity = {name: value for name, value in plan.fields.items() if name in IDENTITY_FIELDS}
        headers = {"x-logparity-mode": plan.mode, "x-logparity-repairs": ", ".join(plan.repairs) or "none"}
        try:
            prompts = await _prompts(request, plan, model, caller)
            budget.check(request, plan, prompts, model.profile, self._policy)
            if plan.route is Route.RELAY:
                return await self._relay(request, plan, prompts, caller, headers)
            reply = _reply(request, plan, prompts, model, caller)
            return (
                await EventStream.open(reply.chunks(), headers)
                if request.stream
                else Answer(await reply.whole(), headers)
            )
        except ApiError as error:
            if error.code == inputs.TOO_LONG:
                error.param = error.param or request.input_field
            raise

    async def _relay(
        self, request: GenerationRequest, plan: Plan, prompts: Sequence[Prompt], caller: Caller, headers: dict[str, str]
    ) -> Answer:
        fields = plan.fields | {"model": caller.model}
        if request.n > 1:
            fields["n"] = request.n
        path = CHAT_PATH
        if isinstance(request, CompletionRequest):
            # As ids, so that no server adds a start token that the text already has (T4).
            path, fields["prompt"] = COMPLETIONS_PATH, prompts[0].ids if len(prompts) == 1 else [p.ids for p in prompts]
        backend = self._catalog.backend
        if not request.stream:
            return Answer(await backend.relay(path, orjson.dumps(fields), caller), headers)
        fields["stream"] = True
        if request.stream_options is not None:
            fields["stream_options"] = request.stream_options.model_dump(exclude_none=True)
        return await EventStream.open(backend.relay_stream(path, orjson.dumps(fields), caller), headers)


async def _prompts(request: GenerationRequest, plan: Plan, model: Model, caller: Caller) -> list[Prompt]:
    """Empty where the server makes the prompt."""
    if isinstance(request, CompletionRequest):
        return await inputs.read_prompts(request, model, caller)
    if plan.route is Route.TOKENS:
        return [await inputs.read_conversation(plan.fields, model, caller)]
    if model.profile.truncates_prompts and not request.has_media:
        await inputs.read_conversation(plan.fields, model, caller)
    return []


def _reply(request: GenerationRequest, plan: Plan, prompts: Sequence[Prompt], model: Model, caller: Caller) -> Reply:
    renderers: list[ChoiceRenderer]
    if isinstance(request, CompletionRequest):
        renderers = [
            CompletionRenderer(index, request, model.vocabulary, prompts[index // request.n])
            for index in range(request.sequences)
        ]
    else:
        renderers = [ChatRenderer(index, request, model.vocabulary) for index in range(request.n)]
    sources: Sequence[Prompt | None] = prompts or [None]
    generations = [Generation(request, plan, model, caller, prompt) for prompt in sources]
    choices = [generation.choice(number) for generation in generations for number in range(request.n)]
    return Reply(request, caller, choices, renderers)
