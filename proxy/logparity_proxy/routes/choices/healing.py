"""Tokenizes a prompt together with each option (S1, S2), without tokenizing a long prompt once per option."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from operator import add
from typing import NamedTuple, Self

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest, Unsupported
from logparity_contract.offload import offload
from logparity_contract.prompt import Prompt, shared_length
from logparity_contract.requests import text_of
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.generation import prompts
from logparity_proxy.planning import refusals
from logparity_proxy.routes.choices.answers import where_answer_begins
from logparity_proxy.routes.choices.literal import Unmarker
from logparity_proxy.routes.choices.request import MAX_COMBINED_BYTES

_ID_BYTES, _COPY_BYTES = 40, 16  # for each token of the prompt and each option
OPTION_BYTES = 200  # for each character of an option, which becomes part of an entry
_TAIL = 256
_ANCHOR = 4  # tokens of the tail that an option must leave as they are
_WORD_START = re.compile(r"(?<=\S)\s(?=\w)")
_PLACEHOLDER = "\u16f0"  # a rune that no template treats specially


class _Tokenized(NamedTuple):
    text: str
    ids: Sequence[int]
    wholes: Sequence[Sequence[int]]  # the prompt with each option


@dataclass(frozen=True, slots=True)
class Split:
    """Each option's tokens, as a context that all share and a branch of its own."""

    context: Sequence[int]
    branches: list[Sequence[int]]
    healed: bytes  # the prompt after the context
    in_prompt: list[int]  # how many of each branch's first tokens lie wholly in the prompt
    prompt_tokens: int

    @classmethod
    def of(
        cls,
        text: str,
        prompt: Sequence[int],
        wholes: Sequence[Sequence[int]],
        start: int | None,
        vocabulary: Vocabulary,
    ) -> Self:
        """`wholes` are the tokens of the prompt with each option; `start` is the model's start token."""
        shared = min(shared_length(prompt, whole) for whole in wholes)
        if not shared and start is None:
            raise InvalidRequest("prompt", "has no token before the options, and the model has no start token")
        context = prompt[:shared] if shared or start is None else [start]
        branches = [whole[shared:] for whole in wholes]
        rest = b"".join(map(vocabulary.literal, prompt[shared:]))
        in_prompt = [
            sum(end <= len(rest) for end in accumulate(len(vocabulary.literal(t)) for t in b)) for b in branches
        ]
        for index, branch in enumerate(branches):
            if in_prompt[index] == len(branch):
                raise InvalidRequest(f"options[{index}]", "adds no token to the prompt")
        has_dummy_space = vocabulary.dummy_space and not text.encode().endswith(rest)
        return cls(context, branches, rest.removeprefix(b" ") if has_dummy_space else rest, in_prompt, len(prompt))


async def split_text(text: str, endings: Sequence[str], model: Model, caller: Caller, mark: str = "") -> Split:
    """`mark` stands inside the names of control tokens that are to be read as text."""
    _check_known(model, endings, "prompt")
    await prompts.check_text(text, model, caller, "prompt")
    prompt = await model.driver.encode(text, caller)
    ids = prompt.ids[: len(prompt.ids) - prompt.closing]
    wholes = await continued(prompt, endings, model, caller)
    return await _split(_Tokenized(text, ids, wholes), mark, model, caller, "prompt")


async def split_chat(fields: Json, endings: Sequence[str], model: Model, caller: Caller, mark: str = "") -> Split:
    return await _split(await _tokenize_chat(fields, endings, model, caller), mark, model, caller, "messages")


async def _tokenize_chat(fields: Json, endings: Sequence[str], model: Model, caller: Caller) -> _Tokenized:
    *earlier, last = messages = fields["messages"]
    await check_conversation(fields, endings, model, caller)
    if last["role"] != "assistant":
        earlier, last = messages, {"role": "assistant"}
    begun = text_of(last)

    async def rendered(ending: str) -> Prompt:
        continuing = {"messages": [*earlier, last | {"content": begun + ending}], "continue_final_message": True}
        return await model.driver.encode_chat(fields | continuing, caller)

    marked = Prompt((), "")
    with suppress(
        InvalidRequest, Unsupported
    ):  # some templates take no answer without a thought; any other fault recurs below
        marked = await rendered(_PLACEHOLDER)
    text = marked.text.removesuffix(_PLACEHOLDER)
    as_continued = text if marked.text.endswith(_PLACEHOLDER) else None
    if moved := await where_answer_begins(fields | {"messages": earlier}, last, as_continued, model, caller):
        return _Tokenized(moved.text, moved.ids, await continued(moved, endings, model, caller))
    own = await model.driver.encode(text, caller, add_special_tokens=False)
    (whole,) = await continued(own, [_PLACEHOLDER], model, caller)
    added = list(marked.ids[: max(0, len(marked.ids) - len(whole))])
    if [*added, *whole] == list(marked.ids):
        prompt = Prompt([*added, *own.ids], text, opening=len(added))
        # A template may trim a message, so an option that opens with white space is rendered to see.
        spaced = next((ending for ending in endings if ending[0].isspace()), None)
        if spaced is not None and not (await rendered(spaced + _PLACEHOLDER)).text.startswith(text + spaced):
            endings = [ending.lstrip() for ending in endings]
        return _Tokenized(text, prompt.ids, await continued(prompt, endings, model, caller))

    # The server's ids are not those of the text that they spell, so it renders each option.
    check_combined(text, endings)
    await caller.memory.use(_ID_BYTES * len(marked.ids) * len(endings))
    wholes = [(await rendered(ending)).ids for ending in endings]
    ids = (await rendered("")).ids if begun else marked.ids[: shared_length(marked.ids, (await rendered("a")).ids)]
    return _Tokenized(text, ids, wholes)


async def continued(prompt: Prompt, endings: Sequence[str], model: Model, caller: Caller) -> list[list[int]]:
    """The ids of the prompt with each ending.

    An ending can change only the last few words, so just the prompt's tail is tokenized again. The result stands if
    it leaves the tail's first tokens as they were.
    """
    text, ids = prompt.text, list(prompt.ids[: len(prompt.ids) - prompt.closing])
    if len(ids) > model.profile.context_length:
        prompts.check_fit(ids, 0, model, "prompt")
    await caller.memory.use(_COPY_BYTES * len(ids) * len(endings) + OPTION_BYTES * sum(map(len, endings)))
    wholes: dict[str, list[int]] = {}
    cuts = [
        found.start() for found in _WORD_START.finditer(text, max(0, len(text) - 8 * _TAIL), max(0, len(text) - _TAIL))
    ]
    if cuts:
        tail, *extended = await model.driver.split([text[cuts[-1] :] + ending for ending in ("", *endings)], caller)
        same = shared_length(tail[::-1], ids[::-1])  # its first token may differ, for want of what came before
        junk = len(tail) - same
        for ending, tokens in zip(endings, extended, strict=True):
            if same >= _ANCHOR and tokens[: junk + _ANCHOR] == tail[: junk + _ANCHOR]:
                wholes[ending] = await offload(len(ids), add, ids[: len(ids) - same], tokens[junk:])
    if rest := [ending for ending in endings if ending not in wholes]:
        check_combined(text, rest)
        for ending, tokens in zip(
            rest, await model.driver.split([text + ending for ending in rest], caller), strict=True
        ):
            wholes[ending] = ids[: prompt.opening] + tokens
    return [wholes[ending] for ending in endings]


async def _split(tokenized: _Tokenized, mark: str, model: Model, caller: Caller, param: str) -> Split:
    text, ids, wholes = tokenized
    copies = _COPY_BYTES * len(ids) * len(wholes)
    if mark:
        check_combined(text, [""] * len(wholes))
        await caller.memory.use(further := _COPY_BYTES * sum(map(len, wholes)))
        copies += further
        unmarker = Unmarker(mark, model, caller)
        text, ids = text.replace(mark, ""), await unmarker.ids(ids)
        wholes = [await unmarker.ids(whole) for whole in wholes]
    start = model.vocabulary.find((model.tokenizer_info.get("bos_token") or "").encode())
    size = 8 * sum(map(len, wholes))
    split = await offload(size, lambda: Split.of(text, list(ids), list(map(list, wholes)), start, model.vocabulary))
    prompts.check_fit([*split.context, *max(split.branches, key=len)], 0, model, param)
    model.vocabulary.check([token for branch in split.branches for token in branch], "options")
    caller.memory.free(copies)  # a request for decisions keeps thousands of splits
    await caller.memory.use(_ID_BYTES * len(split.context))
    return split


async def check_conversation(fields: Json, endings: Sequence[str], model: Model, caller: Caller) -> None:
    _check_known(model, endings, "messages")
    await prompts.check_messages(fields["messages"], model, caller)
    for name in {"chat_template_kwargs", "reasoning_effort"} & fields.keys() & model.profile.routes.ignored_fields:
        raise refusals.not_honoured(name)


def _check_known(model: Model, endings: Sequence[str], param: str) -> None:
    if not model.profile.tokens.knows_prompts:
        raise refusals.unknown_split(Clause.S2, param)
    prompts.check_text_length(max(map(len, endings)), model, "options")
    check_combined("", endings)


def check_combined(text: str, endings: Sequence[str]) -> None:
    if len(text.encode()) * len(endings) + sum(map(len, endings)) > MAX_COMBINED_BYTES:
        raise InvalidRequest("options", f"together with the prompt they must be at most {MAX_COMBINED_BYTES} bytes")
