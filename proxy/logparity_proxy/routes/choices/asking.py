"""One prompt with its options: first tokenized and priced, and then scored. Choices and decisions both ask so."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from logparity_contract.backend import Model
from logparity_contract.clauses import Clause, Repair
from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest
from logparity_contract.requests import Conversation, has_media
from logparity_proxy.generation import prompts
from logparity_proxy.models.watch import Watch
from logparity_proxy.planning import unverified
from logparity_proxy.planning.planner import plan_choices
from logparity_proxy.routes.choices import healing, literal, scoring
from logparity_proxy.routes.choices.request import ChoicesRequest
from logparity_proxy.routes.choices.thinking import Thinker, Thought
from logparity_proxy.web.context import RequestContext


class Scorer(NamedTuple):
    """The model that answers a request."""

    context: RequestContext
    watch: Watch
    model: Model

    @classmethod
    async def named(cls, name: str | None, cache_salt: str | None, context: RequestContext) -> Self:
        watch = await context.models.watch(name, context.caller)
        model = await unverified.model_for_scoring(watch, context.caller)
        if cache_salt is not None:
            context.caller.take_identity({"cache_salt": cache_salt})
        return cls(context, watch, model)

    def repairs(self, *, sees_media: bool, clause: Clause = Clause.S1, param: str = "options") -> tuple[Repair, ...]:
        policy, caller = self.context.policy, self.context.caller
        return plan_choices(self.model.profile, policy, caller, clause=clause, param=param, has_media=sees_media)


@dataclass(frozen=True, slots=True)
class Outcome:
    """The options after one thought, or after none."""

    split: healing.Split
    scored: list[scoring.Scored]
    probabilities: list[float]
    thought: Thought | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Asking:
    asked: ChoicesRequest
    scorer: Scorer
    shown: Model | None  # with the conversation's media; None while it is set aside
    split: healing.Split  # with an empty thought, where there will be one
    baseline: healing.Split | None
    thinker: Thinker | None

    @classmethod
    async def of(cls, asked: ChoicesRequest, scorer: Scorer, size: int) -> Self:
        """`size` is that of the request's texts."""
        model, caller = scorer.model, scorer.context.caller
        fields = None if asked.messages is None else _conversation(asked)
        shown = await prompts.with_media(fields, model, caller) if fields and asked.has_media else model
        texts, thinker, baseline = await literal.texts_of(asked, model, caller, size), None, None
        if fields is None:
            split = await healing.split_text(texts.prompt or "", texts.endings, shown, caller, texts.mark)
        elif asked.think is None:
            marked = fields | {"messages": texts.messages}
            split = await healing.split_chat(marked, texts.endings, shown, caller, texts.mark)
        else:
            thinker = await Thinker.of(asked.think, fields | {"messages": texts.messages}, texts, shown, caller)
            split = await thinker.without_a_thought()
        if texts.baseline is not None:
            baseline = await healing.split_text(texts.baseline, texts.endings, shown, caller, texts.mark)
        return cls(asked=asked, scorer=scorer, shown=shown, split=split, baseline=baseline, thinker=thinker)

    @property
    def cost(self) -> scoring.Cost:
        if self.thinker is None:
            return scoring.cost_of(self.split, self.scorer.model)
        samples, room = self.thinker.think.samples, self.thinker.room(self.split)
        calls, tokens = scoring.cost_of(self.split, self.scorer.model, longer_by=room)
        return scoring.Cost(samples * (calls + 1), samples * (tokens + len(self.split.context) + room))

    def set_aside(self) -> "Asking":
        """For one of many that wait. A picture that has been read can take a hundred times the room of its file."""
        return replace(self, shown=None, thinker=None) if self.asked.has_media else self

    async def outcomes(self) -> list[Outcome]:
        if self.shown is None:
            return await (await self.of(self.asked, self.scorer, len(self.scorer.context.body))).outcomes()
        asked, (context, watch, model) = self.asked, self.scorer
        caller, policy = context.caller, context.policy
        splits: list[tuple[healing.Split, Thought | None]] = [(self.split, None)]
        if self.thinker is not None:
            thoughts = await self.thinker.thoughts(self.thinker.room(self.split), watch, policy)
            splits = [(await self.thinker.split(thought), thought) for thought in thoughts]
        baseline = []
        if self.baseline is not None:  # a text of its own, which has none of the prompt's media
            baseline = await scoring.score_split(self.baseline, model, caller, policy, asked.terminator)
        outcomes = []
        for split, thought in splits:
            scored = await scoring.score_split(
                split, self.shown, caller, policy, asked.terminator, with_lists=asked.top_logprobs > 0
            )
            outcomes.append(Outcome(split, scored, scoring.probabilities(asked, split, scored, baseline), thought))
        return outcomes

    def offer_for_audit(self, outcome: Outcome) -> None:
        sample = self.scorer.context.sample
        if sample is not None and not self.asked.has_media:  # an audit has only the ids
            sample.watch, sample.was_scored, sample.tokens = self.scorer.watch, True, list(outcome.split.context)
            sample.extend(outcome.scored[outcome.probabilities.index(max(outcome.probabilities))].entries)


def _conversation(asked: ChoicesRequest) -> Json:
    names = {"messages", "tools", "chat_template_kwargs", "reasoning_effort"}
    fields = asked.model_dump(include=names, exclude_none=True)
    last = Conversation.from_json(fields).messages[-1]
    if last["role"] == "assistant" and has_media([last]):
        raise InvalidRequest("messages", "the options continue a final assistant message, so it must be only text")
    return fields
