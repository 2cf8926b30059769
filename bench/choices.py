"""`python -m bench.choices vllm|sglang [ROUNDS [SERVER FLAG...]]`: `/v1/choices` beside the usual way.

Each request has a fresh prompt.
"""

import random
import string
import sys
from contextlib import ExitStack
from functools import partial

import httpx

from bench.engine_timing import race, report
from tests.live.targets import launched
from tests.support.serving import client_for, proxy_in_process

PROMPT_TOKENS = 400
_WORDS = "the of and to in is that for on with as by at from this have not are was but they one all time".split()  # noqa: SIM905
_random = random.Random(0)
OPTIONS = {
    "24 one-token options": list(string.ascii_uppercase[:24]),
    "four 8-token options": [f"{first} " + " ".join(_random.choices(_WORDS, k=7)) for first in "ABCD"],
}


def fresh_prompt() -> str:
    return " ".join(_random.choices(_WORDS, k=PROMPT_TOKENS - 4)) + "\nAnswer:\n"


def by_choices(proxy: httpx.Client, options: list[str]) -> None:
    reply = proxy.post("/v1/choices", json={"prompt": fresh_prompt(), "options": options}).raise_for_status().json()
    assert reply["usage"]["prompt_tokens"] == PROMPT_TOKENS, reply["usage"]


def by_echo(server: httpx.Client, options: list[str]) -> None:
    """As evaluation harnesses ask."""
    prompt = fresh_prompt()
    asked = {"prompt": [prompt + option for option in options], "echo": True, "logprobs": 1, "max_tokens": 1}
    server.post("/v1/completions", json=asked | {"temperature": 0}).raise_for_status()


def by_select(server: httpx.Client, options: list[str]) -> None:
    """The two calls that SGLang's client makes: one to cache the prompt, and one for all options."""
    prompt, nothing = fresh_prompt(), {"sampling_params": {"max_new_tokens": 0, "temperature": 0}}
    length = server.post("/generate", json={"text": prompt} | nothing).json()["meta_info"]["prompt_tokens"]
    scored = {"return_logprob": True, "return_text_in_logprobs": True, "logprob_start_len": length - 2}
    server.post(
        "/generate", json={"text": [prompt + option for option in options]} | nothing | scored
    ).raise_for_status()


def main(name: str, rounds: str = "3", *launch: str) -> None:
    flags = {"/v1/choices": ()} | (
        {"with --allow-logprob-token-ids": ("--allow-logprob-token-ids",)} if name == "vllm" else {}
    )
    with ExitStack() as stack:
        url = stack.enter_context(launched(name, launch))
        server = stack.enter_context(client_for(url))
        ways = {
            label: partial(by_choices, stack.enter_context(client_for(stack.enter_context(started))))
            for label, given in flags.items()
            for started in [proxy_in_process("--upstream", url, "--no-access-log", *given)]
        }
        ways |= {"echo": partial(by_echo, server)} if name == "vllm" else {"select": partial(by_select, server)}
        for title, options in OPTIONS.items():
            report(f"{name}, {title}", race({label: partial(way, options) for label, way in ways.items()}, int(rounds)))


if __name__ == "__main__":
    main(*sys.argv[1:])
