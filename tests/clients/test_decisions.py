"""Decisions through other projects' clients and test suite."""

import json

import openai
import pytest

from tests.clients.running import install, result_of, run
from tests.live.targets import launched
from tests.support.decisions import MOOD, REFUND, TEAM, TICKET, assert_right, many, true_answer
from tests.support.serving import SERVERS, proxy_in_process


@pytest.fixture(scope="module")
def upstream(target):
    """The suite's 255 options need a long context."""
    longer = ["--max-model-len", "8192", "--kv-cache-memory-bytes", "800000000"]
    with launched("vllm", longer) if target.name == "vllm" else target.upstream() as url:
        yield url


def test_the_openai_sdk(proxy, oracle):
    questions = [REFUND, TEAM, MOOD, many(30)]
    with openai.OpenAI(base_url=f"{proxy.base_url}/v1", api_key="none", _strict_response_validation=True) as client:
        decision = client.decisions.create(model=oracle.name, input=TICKET, questions=questions)
        with pytest.raises(openai.BadRequestError) as refusal:
            client.decisions.create(model=oracle.name, input=TICKET, questions=[REFUND | {"instructions": ""}])
    assert refusal.value.param == "questions[0].instructions"
    pairs = zip(questions, decision.answers, strict=True)
    gap = max(assert_right(oracle, TICKET, question, answer.model_dump()) for question, answer in pairs)
    print(f"\nopenai, decisions: largest difference {gap:.1e}")


def test_litellm(proxy, oracle):
    given = result_of("litellm-decisions", "with_litellm.py", proxy.base_url, oracle.name, TICKET, json.dumps(REFUND))
    assert given == pytest.approx(true_answer(oracle, TICKET, REFUND)[0][0], abs=1e-3)


def test_jevcompat(target, upstream, tmp_path):
    if target.name not in ("engine", "vllm"):
        pytest.skip("this server is launched with a context that is too short for 255 options")
    install("jevcompat")
    options = [*target.options, *(("--upstream", upstream) if upstream else ()), "--api-key", "a-key-for-tests"]
    with proxy_in_process("--no-access-log", *options) as url:
        # 255 options are two prompts of 5,000 tokens, which take an old CPU more than the default 120 s.
        flags = ["--timeout", 600, "--key", "a-key-for-tests", "--json", tmp_path / "report.json"]
        ended = run(SERVERS / "jevcompat/bin/jevcompat", "test", url, *flags)
    print(ended.stdout[-600:])
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    # With a key, the rule for a server without one cannot be tested.
    unpassed = {result["id"]: result["findings"] for result in results if result["status"] != "pass"}
    assert (ended.returncode, unpassed) == (0, {"auth.ignored-when-off": []})
