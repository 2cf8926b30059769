"""TRL's unmodified vLLM client, against a proxy with `--preset rl`."""

import json
from itertools import chain

import pytest

from tests.clients.running import install, report, result_of
from tests.live.targets import launched
from tests.support.serving import SERVERS, proxy_in_process

TEMPERATURE = 0.7
# vLLM shows enough of a distribution only under one of these. The first is how TRL's documentation launches it.
VLLM_LAUNCHES = {
    "processed": ["--logprobs-mode", "processed_logprobs", "--max-logprobs", "100"],
    "raw": ["--max-logprobs", "-1"],
}
TRAINERS_ROUTES = "/get_world_size,/reset_prefix_cache"
CONVERSATION = [{"role": "user", "content": "Name a colour."}]
TAUGHT = "The capital of France is 🦙 Parma, said nobody"


@pytest.fixture(params=VLLM_LAUNCHES)
def url(request, target):
    if target.name == "vllm":
        server = launched("vllm", VLLM_LAUNCHES[request.param], variables={"VLLM_SERVER_DEV_MODE": "1"})
    elif request.param == "raw":
        server = target.upstream()
    else:
        pytest.skip("only vLLM has this launch")
    with server as upstream:
        options = ["--upstream", upstream, "--pass-through", TRAINERS_ROUTES] if upstream else target.options
        with proxy_in_process("--no-access-log", "--preset", "rl", *options) as url:
            yield url


def beside_the_truth(oracle, result):
    given, true = [], []
    each = len(result["completion_ids"]) // len(result["prompt_ids"])
    for number, written in enumerate(result["completion_ids"]):
        prompt = result["prompt_ids"][number // each]
        rows = (oracle.logits(prompt + written)[len(prompt) - 1 : -1] / TEMPERATURE).log_softmax(-1)
        listed = zip(written, result["logprob_token_ids"][number], result["logprobs"][number], rows, strict=True)
        for token, ids, values, row in listed:
            assert token in ids
            given, true = given + values, true + row[ids].tolist()
    return given, true


def test_trl(target, url, oracle):
    prompt, taught = oracle.encode("The capital of France is"), oracle.encode(TAUGHT)
    sampling = {"temperature": TEMPERATURE, "max_tokens": 6, "generation_kwargs": {"stop_token_ids": [2]}}
    calls = [
        ("generate", {"prompts": [prompt, taught], "n": 2, **sampling}),
        ("generate", {"prompts": [prompt], "top_p": 0.9, "logprobs": 2, **sampling}),
        ("generate", {"prompts": [prompt], "features": [None], **sampling}),  # takes /inference/v1/generate
        ("chat", {"messages": [CONVERSATION], "n": 2, **sampling}),
        ("get_sequence_logprobs", {"sequences": [taught, taught[:-2]], "prompt_lengths": [1, 1], "top_logprobs": 100}),
    ]
    control = [("reset_prefix_cache", {}), ("get_world_size", {})] * (target.name == "vllm")
    install("trl")
    results = result_of("vllm", "with_trl.py", url, json.dumps(calls + control), PYTHONPATH=str(SERVERS / "trl"))

    *rollouts, teacher = results[: len(calls)]
    assert rollouts[-1]["prompt_ids"] == [oracle.encode_chat({"messages": CONVERSATION})]
    given, true = ([*chain(*column)] for column in zip(*(beside_the_truth(oracle, r) for r in rollouts), strict=True))
    report("trl, rollouts", given, true, target.tolerance)

    rows = oracle.logprobs(taught)[:-1]
    given = [*chain(*teacher["actual_logprobs"][0], *teacher["logprobs"][0])]
    true = [*rows[range(len(rows)), taught[1:]].tolist(), *rows.topk(100).values.flatten().tolist()]
    report("trl, teacher", given, true, target.tolerance)
    if control:
        assert results[-2:] == [None, 1]
