"""The two generating routes: parse, plan, then relay or generate."""

from collections.abc import Sequence
from dataclasses import dataclass

import orjson

from logparity_contract import paths
from logparity_contract.backend import Backend, Caller, Chunks, Model
from logparity_contract.errors import ApiError, ErrorCode
from logparity_contract.influences import IDENTITY_FIELDS
from logparity_contract.prompt import Prompt
from logparity_contract.rendering import ChatRenderer, ChoiceRenderer, CompletionRenderer
from logparity_contract.requests import ChatRequest, CompletionRequest, GenerationRequest, parse_body
from logparity_proxy import budget, inputs
from logparity_proxy.answers import REPAIRS_HEADER, Answer, EventStream
from logparity_proxy.calls import Call
from logparity_proxy.catalog import Catalog
from logparity_proxy.generation import Generation
from logparity_proxy.planning import Plan, Route, make_plan
from logparity_proxy.policy import Policy
from logparity_proxy.prompt_scores import scores_for
from logparity_proxy.replies import Reply


@dataclass(frozen=True, slots=True)
class Work:
    """A request that has passed every check that can be made before generating."""

    request: GenerationRequest
    plan: Plan
    model: Model
    caller: Caller
    prompts: Sequence[Prompt]  # empty where the server makes the prompt

    @property
    def headers(self) -> dict[str, str]:
        return {"x-logparity-mode": self.plan.mode, REPAIRS_HEADER: ", ".join(self.plan.repairs) or "none"}

    def choices(self) -> list[Chunks]:
        prompts: Sequence[Prompt | None] = self.prompts or [None]
        scores = scores_for(self.request, self.plan, self.model, self.caller, prompts)
        generations = [
            Generation(self.request, self.plan, self.model, self.caller, *pair)
            for pair in zip(prompts, scores, strict=True)
        ]
        return [generation.choice(number) for generation in generations for number in range(self.request.n)]

    def renderers(self) -> list[ChoiceRenderer]:
        request, vocabulary = self.request, self.model.vocabulary
        if isinstance(request, CompletionRequest):
            return [
                CompletionRenderer(i, request, vocabulary, self.prompts[i // request.n])
                for i in range(request.sequences)
            ]
        return [ChatRenderer(index, request, vocabulary) for index in range(request.n)]


class Completions:
    def __init__(self, catalog: Catalog, policy: Policy) -> None:
        self._catalog = catalog
        self._policy = policy

    async def chat(self, call: Call) -> Answer:
        return await self._serve(ChatRequest.from_json(parse_body(call.content)), call)

    async def legacy(self, call: Call) -> Answer:
        return await self._serve(CompletionRequest.from_json(parse_body(call.content)), call)

    async def prepare(self, request: GenerationRequest, call: Call, *, may_relay: bool = True) -> Work:
        caller = call.caller
        model = await self._catalog.model(request.model, caller)
        inputs.check_listed_ids(request, model)
        bias = await inputs.read_bias(request, model, caller)
        plan = make_plan(request, bias, model.profile, self._policy, may_relay=may_relay)
        for miss in plan.misses:
            caller.miss(miss)
        caller.identity = {name: value for name, value in plan.fields.items() if name in IDENTITY_FIELDS}
        prompts = await _prompts(request, plan, model, caller)
        budget.check(request, plan, prompts, model.profile, self._policy)
        return Work(request, plan, model, caller, prompts)

    async def _serve(self, request: GenerationRequest, call: Call) -> Answer:
        try:
            work = await self.prepare(request, call)
            if work.plan.route is Route.RELAY:
                return await _relay(work, self._catalog.backend(work.caller))
            reply = Reply(request, work.caller, work.choices(), work.renderers())
            if request.stream:
                return await EventStream.open(reply.events(), work.headers)
            return Answer(await reply.whole(), work.headers)
        except ApiError as error:
            if error.code == ErrorCode.CONTEXT_LENGTH_EXCEEDED:
                error.param = error.param or request.input_field
            raise


async def _prompts(request: GenerationRequest, plan: Plan, model: Model, caller: Caller) -> list[Prompt]:
    if isinstance(request, CompletionRequest):
        return await inputs.read_prompts(request, model, caller)
    if plan.route is Route.TOKENS:
        return [await inputs.read_conversation(plan.fields, model, caller)]
    if model.profile.tokens.truncates_prompts and not request.has_media:
        await inputs.read_conversation(plan.fields, model, caller)
    return []


async def _relay(work: Work, backend: Backend) -> Answer:
    request, caller = work.request, work.caller
    path, fields = paths.CHAT, work.plan.fields | {"model": caller.model}
    if request.n > 1:
        fields["n"] = request.n
    if isinstance(request, CompletionRequest):
        # As ids, so that no server adds a start token that the text already has (T4).
        ids = [prompt.ids for prompt in work.prompts]
        path, fields["prompt"] = paths.COMPLETIONS, ids[0] if len(ids) == 1 else ids
    if not request.stream:
        return Answer(await backend.relay(path, orjson.dumps(fields), caller), work.headers)
    fields["stream"] = True
    if request.stream_options is not None:
        fields["stream_options"] = request.stream_options.model_dump(exclude_none=True)
    return await EventStream.open(backend.relay_stream(path, orjson.dumps(fields), caller), work.headers)
