"""Each refusal's remedy is applied, and the request must then be served.

A change to the request or to the proxy is made here. For a change to the server, another target has that launch, and
its own suite shows the case to be served.
"""

import re
from contextlib import ExitStack
from functools import cache

import pytest

from tests.live.cases import CASES, CHOICES
from tests.live.refusals import REFUSALS
from tests.support.remedies import changed_request, ways_in
from tests.support.serving import client_for, proxy_in_process

PROXY_OPTIONS = {
    "start the proxy with --scorer": ("--scorer", "local"),
    "(start the proxy )?with --on-inexact mark": ("--on-inexact", "mark"),
    "start the proxy with --sampling-defaults openai": ("--sampling-defaults", "openai"),
}
LAUNCHES = {
    "launch vLLM with --max-logprobs 100": "vllm-long-lists",
    "launch vLLM with --logprobs-mode processed_logprobs": "vllm-processed",
    "launch vLLM without --logprobs-mode": "vllm",
    "add --max-logprobs -1 so that logits can be normalised": "vllm-logits",
    "launch SGLang with --tool-call-parser": "sglang",
    "use SGLang .* or later": "sglang",
    "launch TGI with --max-top-n-tokens 20": "tgi-3.3.7",
    "launch TGI with --max-top-n-tokens 100": "tgi-long-lists",
    "use a server that has an adapter, directly and without --backend openai": "sglang",
    "use a backend that has it.*": "engine",
}


def found(table, way):
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, way)), None)


def test_every_remedy_helps(target, upstream, proxy, oracle):
    with ExitStack() as stack:

        @cache
        def proxy_with(options):
            if not options:
                return proxy
            arguments = ["--no-access-log", "--upstream", upstream, *target.options, *options]
            return stack.enter_context(client_for(stack.enter_context(proxy_in_process(*arguments))))

        def follow(name, path, request, options, seen):
            """A request may have several faults, so one remedy may lead to the next. None may come twice."""
            response = proxy_with(options).post(path, json=request)
            if response.status_code == 200:
                return
            error = response.json()["error"]
            assert error["code"] == "unsupported_by_backend", (name, seen, error)
            assert error["message"] not in seen, (name, options, seen)
            for way in ways_in(error["message"]):
                print(f"{name}: {way}")
                if (other := found(LAUNCHES, way)) is not None:
                    assert f"(clause {REFUSALS[other].get(name)})" not in error["message"], (name, way)
                elif (added := found(PROXY_OPTIONS, way)) is not None:
                    follow(name, path, request, (*options, *added), [*seen, error["message"]])
                else:
                    follow(
                        name, path, changed_request(request, way, error["param"]), options, [*seen, error["message"]]
                    )

        for name in target.refusals:
            if name.startswith("choices: "):
                follow(name, "/v1/choices", CHOICES[name.removeprefix("choices: ")], (), [])
            elif target.runs(CASES[name]):
                follow(name, CASES[name].path, CASES[name].request(oracle), (), [])
    if not target.refusals:
        pytest.skip("this target refuses nothing")
