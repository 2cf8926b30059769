"""`logparity compare` on llama.cpp in three precisions, held against `llama-perplexity`.

One server runs at a time, so F32's answers are kept, and given again while the others run.
"""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from starlette.requests import Request
from starlette.responses import Response

from logparity._measuring.prompts import DEFAULT_PROMPTS
from tests.command.running import document, write_rows
from tests.live.targets import launched
from tests.support.serving import SERVERS, in_thread, proxy_in_thread
from tests.support.wire import CHAT, reply_of

pytestmark = pytest.mark.server("llamacpp")
TEXTS = [json.loads(line)["prompt"] for line in DEFAULT_PROMPTS.read_text().splitlines()]
CHUNK, CHUNKS = 64, 4


class Keeping:
    """Stands before a proxy. It answers a request as the proxy did, first time for first time."""

    def __init__(self):
        self.proxy, self.kept = None, {}

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        method, path, body = request.method, f"{request.url.path}?{request.url.query}", await request.body()
        answers = self.kept.setdefault((path, body), [])
        answers.append(self.proxy.request(method, path, content=body) if self.proxy else answers.pop(0))
        await Response(answers[-1].content, answers[-1].status_code)(scope, receive, send)


@contextmanager
def against_f32():
    """Yields a function that compares a precision with F32 on some files. F32 itself must come first."""
    keeping = Keeping()

    def compare(precision, files):
        with launched("llamacpp", variables={"QUANT": precision}) as url, proxy_in_thread(url) as proxy:
            keeping.proxy = proxy if precision == "F32" else None
            return [document("compare", kept, url, "--prompts", file, "--concurrency", 1) for file in files]

    with in_thread(keeping) as kept:
        yield compare


def whole_vocabulary_kl(folder, precision=None):
    """Without a precision it saves F32's logits. It scores the second half of each chunk."""
    model = SERVERS / f"gguf-{precision or 'F32'}/model.gguf"
    command = [SERVERS / "llamacpp/bin/llama-perplexity", "-m", model, "-f", folder / "text", "-c", CHUNK, "-b", CHUNK]
    command += ["--chunks", CHUNKS, "-t", 1, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-escape", "--offline"]
    command += ["-ub", 1]  # a token at a time, as the server is asked; a large batch takes other, finer arithmetic
    command += ["--kl-divergence-base", folder / "logits", *(["--kl-divergence"] if precision else [])]
    printed = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout
    return precision and float(re.search(r"Mean\s+KLD:\s+(\S+)", printed)[1])


def test_precisions_are_ranked_and_kl_is_near_that_of_the_whole_vocabulary(oracle, tmp_path):
    text = " ".join(TEXTS[number] for number in (0, 1, 10, 11, 15, 9, 3, 12))
    (tmp_path / "text").write_text(text)
    chunks = [oracle.encode(text)[start : start + CHUNK] for start in range(0, CHUNK * CHUNKS, CHUNK)]
    rows = [{"prompt": oracle.tokenizer.decode(chunk)} for chunk in chunks]
    assert [oracle.encode(row["prompt"]) for row in rows] == chunks
    prompts = write_rows(tmp_path / "prompts.jsonl", rows)

    with against_f32() as compare:
        results = {precision: compare(precision, [prompts])[0] for precision in ("F32", "Q8_0", "Q4_0")}
    print({precision: (result["kl"], result["top1_agreement"]) for precision, result in results.items()})
    assert results["F32"]["kl"] < 1e-5 < results["Q8_0"]["intervals"]["kl"][0]
    assert results["Q8_0"]["intervals"]["kl"][1] < results["Q4_0"]["intervals"]["kl"][0]

    whole_vocabulary_kl(tmp_path)
    for precision in ("Q8_0", "Q4_0"):
        second_half, whole = results[precision]["by_position"][-1], whole_vocabulary_kl(tmp_path, precision)
        print(f"{precision}: {second_half['kl']:.5f} of {whole:.5f}, on {second_half['tokens']} tokens")
        assert (second_half["from"], second_half["to"]) == (CHUNK // 2 + 1, CHUNK)
        assert 0.5 < second_half["kl"] / whole < 1.1  # a lower bound, but the tool keeps F32's values in 16 bits


@pytest.mark.parametrize("sets", [range(5), range(5, 10)], ids=["first-five", "last-five"])
def test_100_tokens_tell_q8_from_f32(oracle, tmp_path, sets):
    """Ten sets, each of five prompts that are in no other."""
    pieces = []
    for start in (0, 4, 8, 12, 16):
        for text in TEXTS:
            ids = oracle.encode(text)[start : start + 21]
            if len(ids) == 21 and oracle.encode(oracle.tokenizer.decode(ids)) == ids:
                pieces.append({"prompt": oracle.tokenizer.decode(ids)})
    files = [write_rows(tmp_path / f"{number}.jsonl", pieces[5 * number : 5 * number + 5]) for number in sets]
    with against_f32() as compare:
        for precision in ("F32", "Q8_0"):
            results = compare(precision, files)
            print(precision, [f"{result['kl']:.1e}" for result in results])
            assert {result["differs"] for result in results} == {precision != "F32"}
            # llama.cpp joins two line breaks before a digit, where transformers does not.
            assert {result["tokens"] for result in results} <= {99, 100}


def test_a_stream_that_ends_inside_a_character_survives_the_noise():
    """The server streams no such token, and with four bits a second run of the same seed often goes another way."""
    message = {"role": "user", "content": '今天下午下了很大的雨，所以我们留在家里喝茶、看书。 {"id": 4821,'}
    asked = {"messages": [message], "temperature": 0.7, "max_tokens": 4, "logprobs": True, "return_token_ids": True}
    asked |= {"stream": True, "stream_options": {"include_usage": True}}
    flags = ("-np", "4", "-ctk", "f16", "-ctv", "f16")
    with (
        launched("llamacpp", flags, variables={"QUANT": "Q4_0"}) as url,
        proxy_in_thread(url) as proxy,
        ThreadPoolExecutor(8) as pool,
    ):
        responses = list(pool.map(lambda seed: proxy.post(CHAT, json=asked | {"seed": seed}), range(100)))
    for response in responses:
        reply = reply_of(asked, response.text)
        (choice,) = reply["choices"]
        entries = choice["logprobs"]["content"]
        spelled = bytes(byte for entry in entries for byte in entry["bytes"] or ())
        assert spelled.decode(errors="replace") == choice["message"]["content"]
        assert len(entries) == reply["usage"]["completion_tokens"] <= 4
        assert len(entries) == 4 or choice["finish_reason"] == "stop"
