"""Tiny random models, engines around them, and the truth from their own forward pass."""

import asyncio
import copy
import random

import torch
import transformers

from logparity_engine.engine import Engine
from logparity_engine.loading import Limits, prepare
from logparity_engine.sampling import Sampling
from tests.support.interpreter import DEVICE

SIZE = 211
_SHAPE = {
    "vocab_size": SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.25,  # large enough that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
BATCHED = {
    "gemma2": {"sliding_window": 7, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "qwen3": {},
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "phi": {},  # a bias in the head
    "cohere": {"logit_scale": 0.5},
    "granite": {"logits_scaling": 4.0},
    "qwen2_moe": {"num_experts": 5, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
}


def tiny(kind="qwen3", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(_SHAPE | options))
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def engine_for(model, **limits):
    return Engine(prepare(copy.deepcopy(model), Limits(**{"cache_tokens": 2000} | limits), DEVICE))


def tokens(count, seed):
    return random.Random(seed).choices(range(3, SIZE), k=count)


@torch.no_grad()
def true_logprobs(model, ids):
    """Row i is for the token after `ids[i]`."""
    return model(torch.tensor([ids]), use_cache=False).logits[0].float().log_softmax(-1)


def error_of(entries, truth, alternatives):
    """The largest error in any value. `truth` has a row for each entry."""
    errors = [0.0]
    for entry, row in zip(entries, truth, strict=True):
        ids, values = [token for token, _ in entry.top], [value for _, value in entry.top]
        assert len(set(ids)) == len(ids) == alternatives
        assert values == sorted(values, reverse=True)
        assert dict(entry.top).get(entry.id, entry.logprob) == entry.logprob
        errors += (torch.tensor([entry.logprob, *values]) - row[[entry.id, *ids]]).abs().tolist()
        errors += (torch.tensor(values) - row.topk(alternatives).values).abs().tolist()
        if entry.rank is not None:
            errors.append(abs(float(row.topk(entry.rank, sorted=False).values.min() - row[entry.id])))
    return torch.tensor(errors).max().item()  # unlike Python's, this maximum keeps a NaN


def error_after(model, context, entries, alternatives):
    ids = [*context, *(entry.id for entry in entries)]
    return error_of(entries, true_logprobs(model, ids)[len(context) - 1 : -1], alternatives)


async def generated(engine, prompt, count, *, options=None, **sampling):
    chunks = engine.generate(prompt, Sampling(max_tokens=count, **sampling), **(options or {}))
    return [chunk.entries[0] async for chunk in chunks]


def together(*coroutines, **options):
    async def gather():
        return await asyncio.gather(*coroutines, **options)

    return asyncio.run(gather())


def record_passes(engine):
    """A list that gains the tokens of each forward pass."""
    passes, compute = [], engine.runner.network.compute

    def recording(chains, along):
        passes.append([token for chain in chains for token in chain.tokens])
        return compute(chains, along)

    engine.runner.network.compute = recording
    return passes
