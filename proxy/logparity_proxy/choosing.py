"""`POST /v1/choices`: the whole distribution over a set of options."""

from logparity_contract.backend import Caller, Model
from logparity_contract.choices import ChoicesRequest, Scored, Split, scores, softmax
from logparity_contract.clauses import Clause
from logparity_contract.entries import Entry, Json
from logparity_contract.errors import Unsupported
from logparity_contract.profile import Profile
from logparity_contract.requests import Conversation, parse_body
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy import budget, option_tokens, refusals
from logparity_proxy.answers import REPAIRS_HEADER, Answer
from logparity_proxy.calls import Call
from logparity_proxy.catalog import Catalog
from logparity_proxy.invariants import check_entries
from logparity_proxy.policy import Policy
from logparity_proxy.replies import inexact_field


class Choosing:
    def __init__(self, catalog: Catalog, policy: Policy) -> None:
        self._catalog = catalog
        self._policy = policy

    async def choices(self, call: Call) -> Answer:
        request = ChoicesRequest.from_json(parse_body(call.content))
        caller = call.caller
        model = await self._catalog.model(request.model, caller)
        if request.cache_salt is not None:
            caller.identity = {"cache_salt": request.cache_salt}
        repairs = plan_choices(model.profile, self._policy, caller)
        endings = [option + request.terminator for option in request.options]
        if request.prompt is not None:
            splits = [await option_tokens.split_text(request.prompt, endings, model, caller)]
        else:
            splits = [await option_tokens.split_chat(_conversation(request), endings, model, caller)]
        if request.baseline_prompt is not None:
            splits.append(await option_tokens.split_text(request.baseline_prompt, endings, model, caller))
        scored, *baseline = [await score_split(split, model, caller, self._policy) for split in splits]

        probabilities = softmax(scores(request, splits[0], scored, baseline[0] if baseline else ()))
        options = [
            {
                "index": index,
                "text": request.options[index],
                "probability": probabilities[index],
                "logprob": option.logprob,
                "healed_logprob": option.healed_logprob,
                "greedy": option.greedy,
                "tokens": [_token(entry, model.vocabulary) for entry in option.own],
            }
            for index, option in enumerate(scored)
        ]
        reply = {
            "object": "choices",
            "model": request.model or caller.model,
            "best": probabilities.index(max(probabilities)),
            "healed": splits[0].healed.decode(errors="replace"),
            "options": options,
            "usage": {"prompt_tokens": sum(split.prompt_tokens for split in splits), "upstream_calls": caller.calls},
        }
        return Answer.of(reply | inexact_field(caller), {"x-logparity-mode": "raw", REPAIRS_HEADER: repairs})


def plan_choices(profile: Profile, policy: Policy, caller: Caller) -> str:
    """The repairs, or the refusal."""
    if not policy.allows_scoring:
        raise refusals.scoring_is_off(Clause.S1, "options")
    if profile.scoring is None:
        raise Unsupported(
            Clause.S1, "The backend cannot score given tokens", profile.remedy(Clause.S1), param="options"
        )
    if not profile.scoring.exact:
        caller.miss(refusals.inexact_scorer(Clause.S3, "options"))
    return "score-options" + (f", {profile.scoring.delegate}" if profile.scoring.delegate else "")


async def score_split(split: Split, model: Model, caller: Caller, policy: Policy) -> list[Scored]:
    scoring, context = model.profile.scoring, len(split.context)
    assert scoring is not None
    own = sum(map(len, split.branches))
    passes = 1 if scoring.reuses_prefix else sum(len(branch) > 1 for branch in split.branches) + 1
    budget.check_totals(own - len(split.branches) if scoring.steps else 1, context * passes + own, policy)
    if scoring.longest is not None and context + max(map(len, split.branches)) > scoring.longest:
        raise Unsupported(
            Clause.S1, f"The backend scores at most {scoring.longest} tokens", "Shorten it", param="prompt"
        )
    branches = await model.driver.score_branches(split.context, split.branches, 1, caller)
    for index, entries in enumerate(branches):
        check_entries(entries)
        # No reply is near enough to be marked: without one option's value, no probability is known.
        if not all(entry.logprob is not None for entry in entries):
            problem = f"The backend gave no value for a token of option {index}"
            raise Unsupported(Clause.S3, problem, model.profile.remedy(Clause.S1), param="options")
        if not all(entry.top for entry in entries):
            caller.miss(Unsupported(Clause.S5, "The backend hid a most likely token", model.profile.remedy(Clause.S1)))
    return [Scored(entries[:skip], entries[skip:]) for entries, skip in zip(branches, split.in_prompt, strict=True)]


def _conversation(request: ChoicesRequest) -> Json:
    fields = request.model_dump(include={"messages", "tools", "chat_template_kwargs"}, exclude_none=True)
    if Conversation.from_json(fields).has_media:
        raise Unsupported(Clause.S1, "A prompt with media cannot be scored from its ids", "Send text", param="messages")
    return fields


def _token(entry: Entry, vocabulary: Vocabulary) -> Json:
    data = vocabulary.own_bytes(entry.id)
    return {"id": entry.id, "token": vocabulary.spell(entry.id), "bytes": data and list(data), "logprob": entry.logprob}
