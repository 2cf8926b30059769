"""C6: the model reads the prompt that was asked for."""

from typing import Any

from logparity_conformance.cases.case import PROXY_OR_REFUSAL, Basis, case
from logparity_conformance.cases.setups import offered_a_tool
from logparity_conformance.gaps import distance, widest
from logparity_conformance.noise import LEAST_TOLERANCE
from logparity_conformance.probe import long_enough
from logparity_conformance.replies import Reply, read_document
from logparity_conformance.trial import Trial, from_the_start
from logparity_conformance.verdicts import CannotRun, Inconclusive, Refused, Wrong

_SHAPING = ("messages", "tools", "reasoning_effort", "chat_template_kwargs")


async def _answered(trial: Trial, role: str = "assistant", **fields: Any) -> Reply:
    messages = [{"role": "user", "content": "Is ice cold?"}, {"role": role, "content": "Yes, it"}]
    return await trial.chat(messages=messages, max_tokens=1, **fields)


def _prompt_tokens(reply: Reply) -> int:
    if reply.prompt_tokens is None:
        raise Inconclusive("The reply does not count the prompt's tokens.", reply)
    return reply.prompt_tokens


@case("C6.continue", Basis.CHOICE, "A final assistant message is continued exactly when asked", PROXY_OR_REFUSAL)
async def continued(trial: Trial) -> None:
    closed = await _answered(trial)
    left_open = await _answered(trial, continue_final_message=True, add_generation_prompt=False)
    if _prompt_tokens(left_open) >= _prompt_tokens(closed):
        expected = f"a continued prompt of fewer tokens than the closed one's {closed.prompt_tokens}, or a refusal"
        raise Wrong(expected, f"{left_open.prompt_tokens} tokens", closed, left_open)


@case("C6.role", Basis.CHOICE, "A final assistant message is not read as the user's")
async def role(trial: Trial) -> None:
    own = await _answered(trial)
    try:
        users = await _answered(trial, "user")
    except (Refused, CannotRun) as failure:  # many templates want the roles to alternate
        raise Inconclusive("Two messages from the user cannot be sent to compare with.", *failure.evidence) from None
    if _prompt_tokens(own) != _prompt_tokens(users):
        return
    one, other = (long_enough(reply, 1).entries[0] for reply in (own, users))
    if distance(one, other) > await trial.tolerance():
        return
    if distance(one, other) > LEAST_TOLERANCE or len(one.top) < 2 or (await trial.noise()).grid:
        raise Inconclusive("The two prompts give values that noise could make of one.", own, users)
    raise Wrong(f"other values than {other}, which follow the user's words", str(one), own, users)


@case("C6.tokenize", Basis.CHOICE, "/tokenize makes the prompt that the same chat is given", PROXY_OR_REFUSAL)
async def tokenize(trial: Trial) -> None:
    reply = await offered_a_tool(trial)
    exchange = await trial.send("/tokenize", {name: (reply.exchange.body or {}).get(name) for name in _SHAPING})
    document = read_document(exchange)
    ids = document.get("tokens") if isinstance(document, dict) else None
    count = len(ids) if isinstance(ids, list) else 0
    if count != _prompt_tokens(reply):
        raise Wrong(f"{reply.prompt_tokens} tokens, as the chat's usage says", str(count), reply, exchange)


@case("C6.like-prompt", Basis.CHOICE, "Nothing is reused from a prompt that differs earlier on")
async def like_prompt(trial: Trial) -> None:
    tolerance = await trial.tolerance()
    # A fault has to come back. The first prompts are in the cache by then, so the second look takes new ones.
    for _ in range(2):
        prompt, longer = trial.prompts.alike()
        cold = long_enough(await trial.ask(prompt, max_tokens=1), 1)
        between = await trial.ask(longer, max_tokens=1)
        gap = widest(from_the_start(cold, await trial.again(cold)))
        if gap.size <= tolerance:
            if widest(from_the_start(cold, between)).size <= tolerance:
                raise Inconclusive("The two prompts give values that noise could make of one.", cold, between)
            return
    actual = f"with the first request sent again after the second, {gap.actual}"
    raise Wrong(f"{gap.expected}, within {tolerance:.2g}", actual, cold, between)
