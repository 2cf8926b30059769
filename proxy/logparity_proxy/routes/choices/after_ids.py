"""Tokenizes options after ids that the model has sampled, which no tokenizer need give for their text (S9, C8)."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.errors import Unsupported
from logparity_contract.offload import offload
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.routes.choices.healing import OPTION_BYTES, Split, check_combined
from logparity_proxy.routes.choices.literal import Unmarker

# A text's start may get a dummy space. It is then split after the first of these that it does not merge with.
_ANCHORS = ("", "\n", "a")
_ID_BYTES = 16


async def split_after(
    ids: Sequence[int], lead: str, endings: Sequence[str], model: Model, caller: Caller, mark: str = ""
) -> Split:
    """The ids stay as they are. `lead` is text between them and each ending, and is healed as a prompt is (S2)."""
    check_combined(lead, endings)
    texts = [lead + ending for ending in ("", *endings)]
    await caller.memory.use(_ID_BYTES * len(ids) + OPTION_BYTES * sum(map(len, texts)))
    prompt, *wholes = [[ids[-1], *tokens] for tokens in await _split_inside_a_text(texts, model, caller, mark)]
    size = 8 * sum(map(len, wholes))
    split = await offload(size, Split.of, lead.replace(mark, ""), prompt, wholes, None, model.vocabulary)
    return replace(split, context=[*ids[:-1], *split.context], prompt_tokens=len(ids) + len(prompt) - 1)


async def last_as_lead(ids: Sequence[int], model: Model, caller: Caller) -> tuple[Sequence[int], str]:
    """The last token as text, so that an ending may merge with it; unless that text would come back as other ids."""
    lead = (model.vocabulary.own_bytes(ids[-1]) or b"").decode(errors="ignore")
    (again,) = await _split_inside_a_text([lead], model, caller)
    return (ids[:-1], lead) if again == [ids[-1]] else (ids, "")


async def _split_inside_a_text(texts: Sequence[str], model: Model, caller: Caller, mark: str = "") -> list[list[int]]:
    found: dict[str, list[int]] = {"": []}
    unmarker = Unmarker(mark, model, caller) if mark else None
    for anchor in _ANCHORS:
        left = [text for text in texts if text not in found]
        for text, tokens in zip(left, await model.driver.split([anchor + text for text in left], caller), strict=True):
            ids = await unmarker.ids(tokens) if unmarker else tokens
            if last := await offload(80 * len(ids), _spelling, text.replace(mark, "").encode(), ids, model.vocabulary):
                found[text] = last
        if found.keys() >= set(texts):
            return [found[text] for text in texts]
    problem = "The tokenizer does not give back the text that follows the sampled tokens"
    raise Unsupported(Clause.S2, problem, "Use options that it leaves as they are", param="options")


def _spelling(text: bytes, tokens: list[int], vocabulary: Vocabulary) -> list[int] | None:
    """The last tokens, if some spell just that text."""
    lengths = [0, *accumulate(len(vocabulary.literal(token)) for token in reversed(tokens))]
    if len(text) not in lengths:
        return None
    last = tokens[len(tokens) - lengths.index(len(text)) :]
    return last if b"".join(map(vocabulary.literal, last)) == text else None
