"""`logparity score` against float32 transformers."""

import pytest

from tests.command.running import document
from tests.live.cases import STORY

TEXT = STORY[:160] + " Ein Café, 日本語, 🦙.\n\tx = 1"
WINDOW, STRIDE = 48, 24


@pytest.mark.parametrize("way", ["proxied", "bare"])
def test_score(target, upstream, proxy, oracle, way):
    if target.name not in ("engine", "engine-gpt2", "vllm", "sglang", "llamacpp") or (way, upstream) == ("bare", None):
        pytest.skip("one launch of each server that scores every token is enough")
    url = upstream if way == "bare" else proxy.base_url
    score, ids = document("score", TEXT, "--url", url, "--window", WINDOW, "--stride", STRIDE), oracle.encode(TEXT)
    assert [token["id"] for token in score["tokens"]] == ids
    assert score["windows"]["count"] > 1

    errors = []
    for at, token in enumerate(score["tokens"][1:], 1):
        stop = min(len(ids), max(WINDOW, (at // STRIDE + 1) * STRIDE))
        row = oracle.logprobs(ids[stop - WINDOW : stop])[at - (stop - WINDOW) - 1]
        errors += [abs(listed["logprob"] - float(row[listed["id"]])) for listed in (token, *token["top_logprobs"])]
    print(f"{len(ids)} tokens, largest error {max(errors):.1e}")
    assert max(errors) < target.tolerance
