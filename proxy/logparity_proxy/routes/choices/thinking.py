"""Has the model reason, and puts the options where its answer then begins (S9)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json, Kind
from logparity_contract.errors import ErrorCode, InvalidRequest, Unsupported
from logparity_contract.formats import REASONING_FIELDS, THINKING_SWITCHES, Pattern, Place, ReplyFormat
from logparity_contract.prompt import Prompt
from logparity_contract.requests import CompletionRequest, has_media, text_of
from logparity_contract.thinking import Think
from logparity_proxy.config import Policy
from logparity_proxy.generation import pipeline, prompts
from logparity_proxy.generation.fanout import collect
from logparity_proxy.models.watch import Watch
from logparity_proxy.planning import memory
from logparity_proxy.planning.planner import make_plan
from logparity_proxy.routes.choices.after_ids import split_after
from logparity_proxy.routes.choices.healing import Split, check_conversation
from logparity_proxy.routes.choices.literal import Texts, Unmarker

_SPARE = 2  # tokens, since options may be split otherwise after another thought


@dataclass(frozen=True, slots=True)
class Thought:
    ids: Sequence[int]  # as they were sampled, with the closing if the model wrote it
    text: str
    is_cut: bool


@dataclass(frozen=True, slots=True)
class _Ending:
    """How a template goes on from a thought's last word to an answer's first."""

    pattern: Pattern
    space: str
    closing: str
    rest: str

    @classmethod
    def of(cls, found: ReplyFormat) -> Self:
        closings = (region.closing for region in found.regions if region.kind is Kind.REASONING)
        pattern, empty = next(closings, None), found.thought and found.thought.empty
        match = pattern.search(empty) if pattern and empty else None
        if pattern is None or match is None or found.answer_opening is None:
            problem = "This model's chat template shows no way to write a thought before an answer"
            raise Unsupported(Clause.S9, problem, "Leave out `think`, or serve a reasoning model", param="think")
        last, rest = match.string[: match.start()][-1:], match.string[match.end() :]
        opening = found.answer_opening.lstrip() if rest[-1:].isspace() else found.answer_opening
        return cls(pattern, last if last.isspace() else "", match[0], rest + opening)


@dataclass(frozen=True, slots=True, kw_only=True)
class Thinker:
    """For one conversation, which has passed every check that can be made before generating."""

    think: Think
    prompt: Sequence[int]  # up to the thought's opening
    ending: _Ending
    begun: str  # of the answer
    texts: Texts
    model: Model
    caller: Caller

    @classmethod
    async def of(cls, think: Think, fields: Json, texts: Texts, model: Model, caller: Caller) -> Self:
        ending = _Ending.of(model.profile.format)
        await check_conversation(fields, texts.endings, model, caller)
        *earlier, last = messages = fields["messages"]
        if has_media(messages) and not model.profile.media.on_token_route:
            problem = "The backend cannot go on from given tokens after a picture"
            raise Unsupported(Clause.S9, problem, "Leave out `think`, or use the engine", param="think")
        if last["role"] != "assistant":
            earlier, last = messages, {}
        if not earlier or any(map(last.get, REASONING_FIELDS)):
            raise InvalidRequest("think", "needs a question, and no thought in the assistant's last message")
        prompt = await _opened(fields | {"messages": earlier}, model, caller)
        ids = await Unmarker(texts.mark, model, caller).ids(prompt.ids) if texts.mark else prompt.ids
        prompts.check_fit(ids, 0, model, "messages")
        return cls(think=think, prompt=ids, ending=ending, begun=text_of(last), texts=texts, model=model, caller=caller)

    async def without_a_thought(self) -> Split:
        """It shows what scoring will cost, and how much room a thought has."""
        return await self.split(Thought((), "", is_cut=True))

    def room(self, unthought: Split) -> int:
        profile = self.model.profile
        longest = (profile.scoring and profile.scoring.longest) or profile.context_length
        room = longest - len(unthought.context) - max(map(len, unthought.branches)) - _SPARE
        if room < 1:
            problem = f"leave no room for a thought in the context of {longest} tokens"
            raise InvalidRequest("messages", problem, code=ErrorCode.CONTEXT_LENGTH_EXCEEDED)
        return min(room, self.think.max_tokens)

    async def thoughts(self, room: int, watch: Watch, policy: Policy) -> list[Thought]:
        model, caller, closing = self.model, self.caller, self.ending.closing
        token = model.vocabulary.find(closing.encode())
        request = CompletionRequest.from_json(
            self.think.model_dump(include={"temperature", "top_p", "seed"})
            | {"prompt": list(self.prompt), "max_tokens": room, "n": self.think.samples, **caller.identity}
            | ({"stop": closing} if token is None else {"stop_token_ids": [token]})
            | {"return_token_ids": True}
        )
        plan = make_plan(request, {}, model.profile, replace(policy, mode="raw", pins_sampling=True))
        for miss in plan.misses:
            caller.miss(miss)
        prompt = [Prompt.from_ids(self.prompt, model.vocabulary)]
        await caller.memory.reserve(memory.foresee(request, plan, prompt, 0))
        prepared = pipeline.Prepared(request, plan, model, caller, prompt, None, False, watch, watch.weights_from_now())
        chunks = await collect(pipeline.choices(prepared))
        return [self._thought([entry.id for entry in chunk.entries]) for chunk in chunks]

    def _thought(self, ids: list[int]) -> Thought:
        pieces = list(map(self.model.vocabulary.literal, ids))
        data, closing = b"".join(pieces), self.ending.closing.encode()
        if (start := data.find(closing)) >= 0:
            ends = enumerate(accumulate(map(len, pieces)), 1)
            count = next(count for count, end in ends if end >= start + len(closing))
            return Thought(ids[:count], data[:start].decode(errors="replace").strip(), is_cut=False)
        count = len(ids) - (bool(ids) and ids[-1] in self.model.end_tokens)  # it ended its turn inside the thought
        return Thought(ids[:count], b"".join(pieces[:count]).decode(errors="replace").strip(), is_cut=True)

    async def split(self, thought: Thought) -> Split:
        model, ending = self.model, self.ending
        ids, lead = [*self.prompt, *thought.ids], ending.rest
        last = model.vocabulary.literal(ids[-1])
        if thought.is_cut:
            lead = ("" if last[-1:].isspace() else ending.space) + ending.closing + lead
        else:  # the closing's last token may hold some of what follows
            written = model.vocabulary.join(ids[-len(ending.closing) - 1 :]).decode(errors="replace")
            lead = lead.removeprefix(written.rpartition(ending.closing)[2])
        return await split_after(ids, lead + self.begun, self.texts.endings, model, self.caller, self.texts.mark)


async def _opened(fields: Json, model: Model, caller: Caller) -> Prompt:
    """The generation prompt with thinking on, up to the inside of a thought."""
    found = model.profile.format
    if "reasoning_effort" not in fields and "chat_template_kwargs" not in model.profile.routes.ignored_fields:
        given = fields.get("chat_template_kwargs", {})
        if given.keys().isdisjoint(THINKING_SWITCHES):
            fields = fields | {"chat_template_kwargs": dict.fromkeys(THINKING_SWITCHES, True) | given}
    asking = await model.driver.encode_chat(fields, caller)
    place = found.start(asking.text).place
    if place is Place.ANSWER:
        raise InvalidRequest(
            "think", "cannot go with a reasoning_effort or chat_template_kwargs that turn thinking off"
        )
    if place is Place.THOUGHT or found.thought is None:
        return asking
    return await model.driver.with_other_end(asking, asking.text + found.thought.opening, model.vocabulary, caller)
