"""`python -m bench.proxy_speed [GATEWAY...]`: each on one core, under wrk, before the same replaying upstream.

It needs Linux, two cores, wrk and nginx. LiteLLM and sglang-router are installed on first use.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
from contextlib import nullcontext

from bench.gateways import KEY, LOAD_CORE, cpu_seconds, gateway, on_core, upstream
from tests.sidecar.probing import RELAYED, STREAM, assert_right
from tests.support.replaying import LONG_REQUEST
from tests.support.serving import client_for
from tests.support.streams import concurrent_streams
from tests.support.wire import CHAT

GATEWAYS = ("direct", "logparity", "litellm", "sglang-router", "nginx")
SMALL = LONG_REQUEST | {"max_tokens": 16, "top_logprobs": 5}
STREAMED_TOKENS = 256
PACE, PACED_STREAMS, PACED_TOKENS = 0.04, 32, 100  # as a GPU sends them
THROUGHPUT = {
    "16 x top-5, req/s": SMALL,
    "256 x top-20, req/s": LONG_REQUEST,
    "relayed, req/s": RELAYED | {"max_tokens": 16},
}
_SCRIPT = """wrk.method, wrk.body = "POST", [==[%s]==]
wrk.headers["content-type"] = "application/json"
wrk.headers["authorization"] = "Bearer %s"
done = function(summary, latency)
  local errors = summary.errors
  io.write(string.format("RESULT %%f %%d %%d\\n", summary.requests / summary.duration * 1e6, latency:percentile(50),
    errors.status + errors.connect + errors.read + errors.write))
end
"""


def load(url: str, asked: dict, connections: int, seconds: int) -> tuple[float, float]:
    """Requests per second, and the median latency in milliseconds."""
    with client_for(url, headers={"authorization": f"Bearer {KEY}"}) as client:
        # This also waits out what an earlier load left behind.
        assert_right(asked, client.post(CHAT, json=asked).text)
    with tempfile.NamedTemporaryFile("w") as script:
        script.write(_SCRIPT % (json.dumps(asked), KEY))
        script.flush()
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--timeout", "300", "-s", script.name, url + CHAT]
        printed = subprocess.run(on_core(LOAD_CORE, *command), capture_output=True, text=True, check=True).stdout
    rate, median, errors = map(float, re.findall(r"RESULT (.*)", printed)[0].split())
    assert not errors, printed
    return rate, median / 1000


def paced_cost(url: str, pid: int, asked: dict) -> float:
    """Microseconds of the gateway's CPU for each token, before an upstream that pauses for `PACE`."""
    before = cpu_seconds(pid)
    replies = concurrent_streams(
        url.rstrip("/"), PACED_STREAMS, asked | {"max_tokens": PACED_TOKENS}, {"authorization": f"Bearer {KEY}"}
    )
    spent = cpu_seconds(pid) - before
    for sent, text in replies:
        assert_right(sent, text)
    return 1e6 * spent / (PACED_STREAMS * PACED_TOKENS)


def measure_paced(url: str, pid: int) -> dict[str, float]:
    paced_cost(url, pid, SMALL)  # warms the caches
    return {
        f"{title}, CPU us/token": statistics.median(paced_cost(url, pid, asked) for _ in range(3))
        for title, asked in (("paced top-5", SMALL), ("paced relay", RELAYED))
    }


def measure(name: str, url: str) -> dict[str, float]:
    load(url, SMALL, 8, 1)
    figures = {
        "16 x top-5 alone, ms": load(url, SMALL, 1, 2)[1],
        "relayed alone, ms": load(url, THROUGHPUT["relayed, req/s"], 1, 2)[1],
    }
    for title, asked in (("streamed top-5", SMALL), ("streamed relay", RELAYED)):
        alone = load(url, asked | STREAM | {"max_tokens": STREAMED_TOKENS}, 1, 3)[1]
        figures[f"{title}, us/token"] = 1000 * alone / STREAMED_TOKENS
    if name in ("direct", "logparity"):
        for title, form in (("", {}), (" streamed", STREAM)):
            for tokens in (200, 2000):  # the model's context is 2,048
                figures[f"{tokens} x top-20{title}, ms"] = load(
                    url, LONG_REQUEST | form | {"max_tokens": tokens}, 1, 3
                )[1]
    # The longest comes last, and runs until a slow gateway has had time for several rounds of its 64 connections.
    for title, asked in sorted(THROUGHPUT.items(), key=lambda item: item[1]["max_tokens"]):
        figures[title] = load(url, asked, 64, {16: 10, 256: 60}[asked["max_tokens"]] if name == "litellm" else 6)[0]
    return figures


def main(names: list[str]) -> None:
    results = {}
    with upstream() as behind:
        for name in names:
            with nullcontext((behind, 0)) if name == "direct" else gateway(name, behind) as (url, _):
                results[name] = measure(name, url)
    with upstream(PACE) as behind:
        for name in (name for name in names if name != "direct"):
            with gateway(name, behind) as (url, pid):
                results[name] |= measure_paced(url, pid)
    print(f"{'':<30}" + "".join(f"{name:>15}" for name in names))
    for title in dict.fromkeys(title for figures in results.values() for title in figures):
        cells = (f"{figures[title]:.2f}" if title in figures else "" for figures in results.values())
        print(f"{title:<30}" + "".join(f"{cell:>15}" for cell in cells))


if __name__ == "__main__":
    main(sys.argv[1:] or list(GATEWAYS))
