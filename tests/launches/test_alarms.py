"""A server's own noise sets off none of the checks."""

import random
import statistics
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from logparity._datasets import witnesses
from logparity._measuring.prompts import DEFAULT_PROMPTS, read_prompts
from tests.labelling.running import Labeller, jsonl
from tests.live.targets import launched
from tests.sidecar.probing import metric
from tests.support.serving import SERVERS, client_for, proxy_in_process
from tests.support.wire import CHAT, LEGACY
from tests.zoo.servers import Setup, model_folder

REPLIES = 2000
MODELS = ("thinker", "SmolLM2")  # the second takes half an hour
WORDS = [word for prompt in read_prompts(DEFAULT_PROMPTS, None) for word in prompt.given["prompt"].split(" ")]
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"temperature": 0.2, "top_p": 0.9},
    {"temperature": 1.3, "top_k": 20},
    {"temperature": 1, "repetition_penalty": 1.2},
    {"temperature": 0.7, "logit_bias": {"198": -100, "260": 4}},
    {"temperature": 0.7, "stop": ["e t", "\n\n"]},
]


def text_of(chance, longest):
    start = chance.randrange(len(WORDS) - longest)
    return " ".join(WORDS[start : start + chance.randint(2, longest)]) or "a"


def draw(chance):
    fields = chance.choice(SETTINGS) | {"max_tokens": chance.choice([1, 2, 4, 8]), "stream": chance.random() < 0.3}
    listed, text = chance.choice([0, 2, 20]), text_of(chance, 6)
    if chance.random() < 0.15:
        return CHAT, fields | {
            "messages": [{"role": "user", "content": text}],
            "logprobs": True,
            "top_logprobs": listed,
        }
    return LEGACY, fields | {"prompt": text, "logprobs": listed}


def assert_no_alarm(url):
    chance = random.Random(0)
    with client_for(url) as proxy, ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda one: proxy.post(one[0], json=one[1]), [draw(chance) for _ in range(REPLIES)]))
        audits = {outcome: metric(proxy, "audits_total", outcome=outcome) for outcome in ("agreed", "differed")}
        repairs = Counter(reply.headers.get("x-logparity-repairs") for reply in replies)
        print(f"\n{audits}, mean {metric(proxy, 'audit_difference_sum') / sum(audits.values()):.3f}; {dict(repairs)}")
        failed = [reply.text for reply in replies if reply.status_code != 200 or '{"error"' in reply.text]
        assert (failed, audits["differed"], metric(proxy, "reprobes_total")) == ([], 0, 0)
        assert audits["agreed"] > 100
        assert not any('"F6"' in reply.text or '"V1"' in reply.text for reply in replies)


def assert_taken_for_one_model(url, monkeypatch):
    def noted(before, now):
        gaps.append(gap_of(before, now))
        return gaps[-1]

    chance, gaps, gap_of = random.Random(0), [], witnesses._gap
    monkeypatch.setattr(witnesses, "_gap", noted)
    rows = [{"text": text_of(chance, 12)} for _ in range(48)]
    asked = {"template": "Text: {text}\nIt is", "options": ("-o", " good", "-o", " not so good"), "name": "rows.jsonl"}
    for count in range(4, len(rows) + 1, 11):
        result = Labeller(url)(jsonl(rows[:count]), **asked)
        assert result.exit_code == 0, result.output
    print(f"\n{len(gaps)} rows asked again: mean gap {statistics.fmean(gaps):.3f}, largest {max(gaps):.3f}")


def judge(upstream, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with proxy_in_process("--upstream", upstream, "--no-access-log", "--audit-rate", 0.15) as url:
        assert_taken_for_one_model(url, monkeypatch)
        assert_no_alarm(url)


@pytest.mark.server("vllm")
@pytest.mark.parametrize("model", MODELS)
def test_bfloat16_is_no_alarm(model, tmp_path, monkeypatch):
    flags = ("--dtype", "bfloat16", "--logprobs-mode", "processed_logprobs")
    with launched("vllm", flags) if model == "SmolLM2" else Setup("vllm", model).upstream(*flags) as upstream:
        judge(upstream, tmp_path, monkeypatch)


@pytest.mark.server("llamacpp")
@pytest.mark.parametrize("model", MODELS)
def test_four_bits_are_no_alarm(model, tmp_path, monkeypatch):
    flags = ("-np", "4", "-t", "1", "-ctk", "f16", "-ctv", "f16")
    if model != "SmolLM2":
        flags += ("--jinja", "-m", tmp_path / "model.gguf")
        command = [SERVERS / "llamacpp/bin/llama-quantize", model_folder(model) / "model.gguf", flags[-1], "Q4_0"]
        subprocess.run(command, check=True, capture_output=True)
    with launched("llamacpp", flags, variables={"QUANT": "Q4_0"}) as upstream:
        judge(upstream, tmp_path, monkeypatch)
