import math

import pytest

import logparity
from tests.support.choices import true_options
from tests.support.serving import free_port, proxy_in_thread


@pytest.fixture(scope="module")
def url(tiny):
    with proxy_in_thread(model=tiny.name) as proxy:
        yield f"{proxy.base_url}/v1/"


def test_choose_score_and_tokenize(url, tiny):
    with logparity.Client(url) as client:
        choices, score = client.choose("The cat ", ["food", "is"], terminator="."), client.score("The cat 🦙")
        assert client.tokenize([{"role": "user", "content": "Hi"}]) == tiny.encode(
            "<|start|>user\nHi<|end|>\n<|start|>assistant\n"
        )
    healed, truth = true_options(tiny, "The cat ", ["food", "is"], ".")
    assert (choices.healed, [o.logprob for o in choices.options]) == (
        healed,
        pytest.approx([o.logprob for o in truth], abs=1e-3),
    )
    assert choices.probabilities[choices.best.text] > 0.5
    ids = tiny.encode("The cat 🦙")
    total = sum(float(row[token]) for row, token in zip(tiny.logprobs(ids), ids[1:], strict=False))
    assert [token.id for token in score.tokens] == ids
    assert score.perplexity == pytest.approx(math.exp(-total / (len(ids) - 1)), rel=1e-3)


@pytest.mark.anyio
async def test_the_async_client_gives_the_same(url):
    async with logparity.AsyncClient(url) as client:
        results = await client.choose("a", ["b", "c"]), await client.score("a b"), await client.tokenize("a b")
    with logparity.Client(url) as client:
        assert results[0].probabilities == pytest.approx(client.choose("a", ["b", "c"]).probabilities, abs=1e-4)
        assert (results[1].logprob, results[2]) == (
            pytest.approx(client.score("a b").logprob, abs=1e-4),
            client.tokenize("a b"),
        )


def test_errors_carry_the_proxys_reason(url):
    with logparity.Client(url) as client, pytest.raises(logparity.LogparityError, match="twice") as refused:
        client.choose("a", ["b", "b"])
    assert (refused.value.status, refused.value.param) == (400, "options")
    with (
        logparity.Client(f"http://127.0.0.1:{free_port()}") as client,
        pytest.raises(logparity.LogparityError, match="running"),
    ):
        client.tokenize("a")
