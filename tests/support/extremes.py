"""Requests at and past each limit, and a real proxy process whose memory is watched."""

import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import orjson

from bench.memory import megabytes
from tests.support.mock_vllm import SIZE
from tests.support.serving import ROOT, client_for, free_port, in_process, serve_command
from tests.support.wire import CHAT, LEGACY

CONTEXT, BODY = 131072, 32 * 2**20
GIB = 2**30 / 1e6  # in megabytes
# A client leaves a reply after this much: a legal one can be many gigabytes, and is written at an even pace.
_ENOUGH = 4 * 2**20


@contextmanager
def capped_proxy(tokenizer, *arguments, **options):
    """Yields the URL and the process id of one that may have 1 GiB, before a mock."""
    behind, port = free_port(), free_port()
    upstream, url = f"http://127.0.0.1:{behind}", f"http://127.0.0.1:{port}"
    command = serve_command(port, "--upstream", upstream, "--tokenizer", tokenizer, "--max-memory", "1GiB", *arguments)
    with (
        in_process([sys.executable, "-m", "tests.support.mock_vllm", behind], f"{upstream}/health", cwd=ROOT),
        in_process([*command, "--no-access-log"], f"{url}/readyz", **options) as process,
    ):
        yield url, process.pid


def peak_megabytes(process):
    return megabytes("VmHWM", process)


def long_echo(tokens):
    return {"prompt": _ids(tokens), "echo": True, "logprobs": 20, "max_tokens": 0}


def _ids(count, start=0):
    return [1000 + (start + place) % 40000 for place in range(count)]


def _around(chance, limit, *small):
    """Mostly legal, so that limits meet in one request."""
    return chance.choice([*small, *small, limit, limit, limit + 1])


def _text(chance, size):
    unit = chance.choice(["a1", "the quick brown fox ", "=" * 80, "\U0001f999", '{"a":[1,'])
    return unit * max(1, size // len(unit.encode()))


def _generating(chance):
    fields = {"n": _around(chance, 128, 1, 2), "stream": chance.random() < 0.3}
    if chance.random() < 0.2:
        fields["stop"] = [f"{number:04}" * 256 for number in range(_around(chance, 32, 1))]
    if chance.random() < 0.15:
        fields["logit_bias"] = [0.5] * _around(chance, SIZE)
    if chance.random() < 0.25:
        unit = chance.choice([b"[]", b"{}", b"0", b'"ab"'])
        count = chance.choice([BODY // 50, BODY // 4, BODY - 2**21]) // (len(unit) + 1)
        fields["metadata"] = orjson.Fragment(b"[%s0]" % ((unit + b",") * count))
    return fields


def _completion(chance):
    length, fields = _around(chance, CONTEXT - 1, 400, 8000), _generating(chance)
    count = min(chance.choice([1, 1, 32, 4096 // fields["n"], 4097]), 4_000_000 // length + 1)
    prompts = [_text(chance, length)] * count if chance.random() < 0.5 else [_ids(length, n) for n in range(count)]
    fields |= {"echo": chance.random() < 0.7, "logprobs": _around(chance, 20, 0), "ignore_eos": True}
    return LEGACY, fields | {"prompt": prompts, "max_tokens": chance.choice([0, 0, 1, CONTEXT - length])}


def _chat(chance):
    count, size = chance.choice([1, 1, 200_000]), _around(chance, BODY - 2**10, 100, 2**21)
    messages = [{"role": "user", "content": _text(chance, size // count // 2 if count > 1 else size)}] * count
    fields = {"logprobs": True, "top_logprobs": _around(chance, 20, 0)} if chance.random() < 0.7 else {}
    length = {"max_tokens": chance.choice([1, 2000, 30_000]), "ignore_eos": True}
    return CHAT, _generating(chance) | fields | length | {"messages": messages}


def _choices(chance):
    ending = _text(chance, chance.choice([1, 16_000]))
    options = [f"{number}{ending}" for number in range(_around(chance, 1024, 2))]
    return "/v1/choices", {"prompt": _text(chance, _around(chance, CONTEXT, 10, 10**7)), "options": options}


def _tokenizing(chance):
    size = _around(chance, 4_000_000, 10**6)
    if chance.random() < 0.5:
        return "/tokenize", {"prompt": _text(chance, size), "return_token_strs": True}
    return "/detokenize", {"tokens": [chance.choice([97, 256])] * size}


def _native(chance):
    batch = [_ids(_around(chance, CONTEXT - 1, 400))] * chance.choice([1, 32])
    fields = {"return_logprob": True, "top_logprobs_num": _around(chance, 20, 0), "logprob_start_len": 0}
    return "/generate", fields | {"input_ids": batch, "sampling_params": {"max_new_tokens": 1}}


def draw(chance):
    """A path and a body."""
    kinds = [_completion, _completion, _completion, _chat, _chat, _choices, _tokenizing, _native]
    path, fields = chance.choice(kinds)(chance)
    return path, orjson.dumps(fields)


@dataclass
class Result:
    status: int | None  # None if no reply had begun when the client left
    error: dict | None = None


def send(url, path, body, seconds):
    result, leaving = Result(None), threading.Event()
    timer = threading.Timer(seconds, leaving.set)
    timer.start()
    try:
        with client_for(url) as client, client.stream("POST", path, content=body, timeout=seconds) as response:
            result.status = response.status_code
            if result.status != 200:
                refusal = orjson.loads(response.read())
                result.error = refusal["detail" if path == "/v1/systemone" else "error"]
                return result
            for _ in response.iter_bytes():
                if leaving.is_set() or response.num_bytes_downloaded > _ENOUGH:
                    break
    except httpx.TimeoutException:
        pass
    finally:
        timer.cancel()
    return result
