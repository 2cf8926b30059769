"""The boundary between prompt and option, on both tokenizer families, against tokenizing everything whole."""

import asyncio
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logparity_adapters.common.driver import TokenizingDriver
from logparity_adapters.common.trie import Walker
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract.caller import Caller
from logparity_contract.entries import Entry
from logparity_contract.profile import Logprobs, Profile, Tokens
from logparity_proxy.routes.choices.healing import split_text
from logparity_proxy.routes.choices.literal import texts_of
from logparity_proxy.routes.choices.request import ChoicesRequest
from tests.support.oracle import SMOL, Oracle

PARTS = st.sampled_from(
    ["the", "re", "Par", "is", " ", "  ", "\n", "1", "23", ".", "'s", "é", "你", "好", "🦙", " cat"]
)
PADDING = st.sampled_from(["", "A long prompt, of which only the tail is tokenized again. " * 6, " " * 300, "你" * 300])


PROFILE = Profile(
    backend="none",
    version=None,
    context_length=4096,
    logprobs=Logprobs(views=(), max_alternatives=20),
    scoring=None,
    tokens=Tokens(knows_prompts=True),
)


class TokensOnly(TokenizingDriver):
    generate = score = score_branches = None


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def family(request, tiny_sentencepiece):
    reference = Oracle(SMOL if request.param == "byte-level" else tiny_sentencepiece)

    async def load():
        tokenizer, _ = await Tokenizer.load([reference.name])
        await tokenizer.match(lambda text, _: asyncio.sleep(0, reference.encode(text)), Caller())
        return TokensOnly(tokenizer=tokenizer).as_model(PROFILE)

    return reference.tokenizer, asyncio.run(load())


@settings(max_examples=250)
@given(
    PADDING,
    st.lists(PARTS, max_size=5),
    st.lists(st.lists(PARTS, min_size=1, max_size=3).map("".join), min_size=1, max_size=4),
)
def test_the_boundary(family, padding, parts, options):
    reference, model = family
    text = padding + "".join(parts)
    prompt, wholes = reference.encode(text), [reference.encode(text + option) for option in options]
    if any(whole == prompt for whole in wholes):  # a lone space passes for the dummy one
        return
    split = asyncio.run(split_text(text, options, model, Caller()))

    shared = next(at for at in count() if at == len(prompt) or any(whole[at] != prompt[at] for whole in wholes))
    assert list(split.context) == (prompt[:shared] or [reference.bos_token_id])
    assert split.branches == [whole[shared:] for whole in wholes]
    assert text.encode().endswith(split.healed)
    for option, branch, inside in zip(options, split.branches, split.in_prompt, strict=True):
        sizes = [len(model.vocabulary.literal(token)) for token in branch]
        # The listed tokens cover the option, and would not without the first of them, unless that is the dummy space.
        assert len(option.encode()) <= sum(sizes[inside:])
        assert sum(sizes[inside + 1 :]) < len(option.encode()) or (not text and model.vocabulary.dummy_space)
        assert sum(sizes) - len(option.encode()) - len(split.healed) in (
            (0, 1) if model.vocabulary.dummy_space else (0,)
        )


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=8))
def test_the_trie_scores_each_distinct_token_once(branches):
    scored = []

    def entry(path):
        scored.append(tuple(path))
        return Entry(path[-1], rank=tuple(path))

    async def siblings(prefix, tokens):
        return [entry([*prefix, token]) for token in tokens]

    async def chain(tokens, positions):
        return [entry(tokens[: position + 1]) for position in positions]

    entries = asyncio.run(Walker(siblings, chain, 3).score([7, 8], branches))
    paths = [[(7, 8, *branch[: at + 1]) for at in range(len(branch))] for branch in branches]
    assert [[entry.rank for entry in branch] for branch in entries] == paths
    assert sorted(scored) == sorted({path for branch in paths for path in branch})


@settings(max_examples=150)
@given(PADDING, st.lists(st.one_of(PARTS, st.integers(0, 2)), max_size=8), st.sampled_from([["a"], [" b", 1, "c"]]))
def test_literal_text_is_split_as_transformers_does_without_special_tokens(family, padding, parts, option):
    reference, model = family
    names = [reference.convert_ids_to_tokens(token) for token in range(3)]
    text, option = ("".join(names[part] if isinstance(part, int) else part for part in one) for one in (parts, option))
    text = f"Say {padding}{text}"
    literal = {"prompt": [[0, len(text)]], "options[0]": [[0, len(option)]]}
    asked = ChoicesRequest.from_json({"prompt": text, "options": [option], "literal": literal})

    async def split():
        texts = await texts_of(asked, model, Caller(), 0)
        return await split_text(texts.prompt, texts.endings, model, Caller(), texts.mark)

    found = asyncio.run(split())
    assert [*found.context, *found.branches[0]] == reference.encode(text + option, split_special_tokens=True)
