"""One client for a proxy, a bare server and the engine, from any loop, thread or process."""

import asyncio
import gc
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from starlette.responses import PlainTextResponse

import logparity
from logparity._requests import connection
from tests.command.running import NOWHERE, document, run
from tests.command.test_score import truth
from tests.support.choices import true_options
from tests.support.oracle import Oracle
from tests.support.serving import free_port, in_thread, wait_until
from tests.support.simulated_sglang import SimulatedSglang

TEXT = "The cat sat 🦙"
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the openai package calls its completions


def values(score):
    return [token.logprob for token in score.tokens[1:]]


def test_values_are_the_models(client, tiny):
    ids, (_, options) = tiny.encode(TEXT), true_options(tiny, "The cat ", ["food", "is"], "")
    score, choices = client.score(TEXT, alternatives=3), client.choose("The cat ", ["food", "is"])
    assert ([token.id for token in score.tokens], client.tokenize(TEXT)) == (ids, ids)
    assert values(score) == pytest.approx(truth(tiny, ids), abs=1e-3)
    listed = [[other.id for other in token.top_logprobs] for token in score.tokens[1:]]
    assert listed == tiny.logprobs(ids)[:-1].topk(3).indices.tolist()
    assert [one.logprob for one in choices.options] == pytest.approx([one.logprob for one in options], abs=1e-3)


@pytest.mark.parametrize("stream", [False, True])
def test_an_openai_client_takes_the_same_route(client, tiny, stream):
    """The bare server would give these at the temperature."""
    asked = {"model": tiny.name, "prompt": TEXT, "max_tokens": 6, "temperature": 0.3, "logprobs": 1}
    with openai.OpenAI(**client.for_openai()) as other:
        asked["model"] = client.score("a").model
        reply = other.completions.create(**asked, stream=stream, extra_body={"return_token_ids": True})
        choices = [choice for chunk in (reply if stream else [reply]) for choice in chunk.choices if choice.logprobs]
        with pytest.raises(openai.BadRequestError):
            other.completions.create(**asked | {"logprobs": -5})
    sampled = [token for choice in choices for token in choice.token_ids]
    given = [value for choice in choices for value in choice.logprobs.token_logprobs]
    assert given == pytest.approx(truth(tiny, tiny.encode(TEXT) + sampled)[-len(sampled) :], abs=1e-3)


def test_clients_work_inside_a_running_loop_and_across_loops(bare, direct, tiny):
    client, expected = logparity.AsyncClient(bare), pytest.approx(truth(tiny, tiny.encode(TEXT)), abs=1e-3)

    async def all_ways():
        async with openai.AsyncOpenAI(**client.for_openai()) as other:
            name = (await client.score("a")).model
            chunks = await other.completions.create(model=name, prompt="a", max_tokens=2, logprobs=0, stream=True)
            assert [chunk async for chunk in chunks]
        rows = await client.score_rows([TEXT], token_ids=True)
        return values(await client.score(TEXT)), values(direct.score(TEXT)), rows[0]["logprobs"][1:]

    assert [asyncio.run(all_ways()) for _ in range(2)] == [(expected,) * 3] * 2
    asyncio.run(client.aclose())


def test_the_async_client_loads_the_engine_with_or_without_await(tiny):
    async def both():
        async with await logparity.AsyncClient.load(tiny.name) as one, logparity.AsyncClient.load(tiny.name) as other:
            return await one.tokenize(TEXT), await other.tokenize(TEXT)

    assert asyncio.run(both()) == (tiny.encode(TEXT),) * 2


def test_threads_share_a_client_and_a_copy_is_another(direct):
    with ThreadPoolExecutor(4) as threads, pickle.loads(pickle.dumps(direct)) as copy:
        found = list(threads.map(lambda one: one.score(TEXT).logprob, [direct, copy] * 4))
    assert found == pytest.approx([found[0]] * 8, abs=1e-3)


FORKING = """
import multiprocessing, sys, logparity
client, text = logparity.Client(sys.argv[1]), "word " * 30_000
def count(_): return len(client.tokenize(text)), round(client.score("The cat").logprob, 2)  # a thread, and a socket
before = count(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(count, range(2)) == [before] * 2 == [count(0)] * 2
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_child_has_a_connection_of_its_own_and_no_client_need_be_closed(bare):
    ended = subprocess.run([sys.executable, "-c", FORKING, bare], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, "Unclosed" in ended.stderr, "Traceback" in ended.stderr) == (0, False, False), (
        ended.stderr
    )


def test_a_client_that_nobody_holds_closes(bare):
    client = logparity.Client(bare)
    client.tokenize("a")
    own = client._connection()
    assert own in connection._open
    del client
    gc.collect()
    wait_until(lambda: own not in connection._open)


def test_another_model_at_the_address_is_never_spelled_in_the_old_vocabulary(tiny, tiny_sentencepiece):
    from tests.support.serving import in_process, serve_command

    port = free_port()
    url, other = f"http://127.0.0.1:{port}", Oracle(tiny_sentencepiece)
    with logparity.Client(url, model="served") as client:
        for oracle in (tiny, other):
            command = serve_command(port, "--model", oracle.name, "--alias", f"served={oracle.name}")
            with in_process(command, f"{url}/readyz"):
                score = client.score("One two three")
            assert "".join(token.text for token in score.tokens).endswith("One two three")
            assert values(score) == pytest.approx(truth(oracle, oracle.encode("One two three")), abs=1e-3)


def failure(url, **options):
    with pytest.raises(logparity.LogparityError) as raised, logparity.Client(url, **options) as client:
        client.score(TEXT, alternatives=2)
    return raised.value


def test_an_error_names_the_url_and_its_cause(tiny, bare, proxied):
    assert f"{NOWHERE} did not answer: connection refused" in failure(NOWHERE).message
    assert "secret" not in failure(NOWHERE.replace("//", "//user:secret@")).message
    assert "TLS failed" in failure(bare.replace("http", "https")).message
    with in_thread(PlainTextResponse("no", 404)) as url:
        assert f"{url}: The upstream has no /v1/models. Check the URL." == failure(url).message
    with in_thread(SimulatedSglang(tiny, key="secret")) as url:
        assert (failure(url).status, f"{url} wants a valid key" in failure(url, api_key="x").message) == (401, True)
    assert "Check the model's name" in failure(bare, model="other").message
    assert "is a proxy, which has its own settings" in failure(proxied, on_inexact="mark").message
    with pytest.raises(TypeError, match="'tokeniser' is not"):
        logparity.Client(bare, tokeniser="x")


def test_a_refusal_has_its_clause_and_remedy_as_fields(bare):
    refusal = failure(bare, scoring=False)
    assert (refusal.status, refusal.code, refusal.clause) == (400, "unsupported_by_backend", "L3")
    assert "--no-scoring" in refusal.remedy


@pytest.mark.parametrize("way", ["bare", "engine"])
def test_every_command_takes_a_bare_server_or_the_engine(tiny, bare, way):
    where = ("--url", bare) if way == "bare" else ("--engine", tiny.name)
    logprob = true_options(tiny, "The cat ", ["food", "is"], "")[1][0].logprob
    assert f"{logprob:.2f}"[:-1] in run("choose", "The cat ", "-o", "food", "-o", "is", *where).stdout
    if way == "engine":
        assert document("compare", *where, bare)["kl"] < 1e-6
        checked = run("check", *where, "--only", "V2.order")
        assert (checked.exit_code, "on the engine: conformant" in checked.stdout) == (0, True), checked.output


def test_help_imports_no_more_than_the_command_line_needs():
    program = "import sys; from logparity._cli import app\ntry: app(['--help'])\nfinally: print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "choose" in loaded
    assert {"httpx", "pydantic", "aiohttp", "logparity_contract"} & set(loaded) == set()
