"""`logparity compare --rollouts` on what real samplers report at temperature 0.7."""

import pytest

from tests.command.running import document, write_rows
from tests.live.targets import launched
from tests.support.oracle import SMOL
from tests.support.serving import client_for
from tests.support.wire import LEGACY

PROMPTS = ["Once upon a time", "My favourite meal is", "The trouble with cities", "def parse(line):"]
TOKENS = 24


def from_vllm(client, prompts, sampling):
    asked = {"model": SMOL, "prompt": prompts, "max_tokens": TOKENS, "logprobs": 0, "return_token_ids": True, "seed": 1}
    choices = client.post(LEGACY, json=asked | sampling).json()["choices"]
    return [choice | {"logprobs": choice["logprobs"]["token_logprobs"]} for choice in choices]


def from_sglang(client, prompts, sampling):
    asked = {"input_ids": prompts, "return_logprob": True, "sampling_params": {"max_new_tokens": TOKENS, **sampling}}
    listed = [reply["meta_info"]["output_token_logprobs"] for reply in client.post("/generate", json=asked).json()]
    return [
        {"prompt_token_ids": prompt, "token_ids": [row[1] for row in rows], "logprobs": [row[0] for row in rows]}
        for prompt, rows in zip(prompts, listed, strict=True)
    ]


def case(server, flags, sample, whole, with_top_p, name):
    return pytest.param(server, flags, sample, whole, with_top_p, marks=pytest.mark.server(server), id=name)


@pytest.mark.parametrize(
    ("server", "flags", "sample", "whole", "with_top_p"),
    [
        case("vllm", (), from_vllm, "raw", "raw", "vllm-raw"),
        case("vllm", ("--logprobs-mode", "processed_logprobs"), from_vllm, "tempered", "truncated", "vllm-processed"),
        case("sglang", (), from_sglang, "tempered", "tempered", "sglang"),
    ],
)
def test_rollouts(oracle, tmp_path, server, flags, sample, whole, with_top_p):
    def diagnosed(name, rows):
        found = document("compare", "--rollouts", write_rows(tmp_path / name, rows), url)["diagnosis"]
        print(name, {key: value for key, value in found.items() if key != "fits"})
        return found["meaning"], found["unshifted"], found["temperature"]

    def at_its_temperature(meaning):
        return None if meaning == "raw" else pytest.approx(0.7, abs=0.01)

    prompts = list(map(oracle.encode, PROMPTS))
    with launched(server, flags) as url, client_for(url) as client:
        rows, cut = (sample(client, prompts, {"temperature": 0.7, "top_p": top_p}) for top_p in (1, 0.8))
        late = [row | {"logprobs": [0.0, *row["logprobs"][:-1]]} for row in rows]
        assert diagnosed("whole", rows) == (whole, whole, at_its_temperature(whole))
        assert diagnosed("top_p", cut) == (with_top_p, with_top_p, at_its_temperature(with_top_p))
        assert diagnosed("late", late) == ("shifted", whole, at_its_temperature(whole))
