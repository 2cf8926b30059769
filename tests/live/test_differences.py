"""Whatever a real server serves without logprobs, the proxy serves alike."""

import pytest

from tests.live.plain_requests import DIFFERENCES, FATAL, FEWEST_SERVED, REQUESTS
from tests.support.responses import RESPONSES, said_in
from tests.support.serving import client_for, proxy_in_process
from tests.support.wire import CHAT, LEGACY, events, reply_of


def meaning(path, body, reply, bare):
    """What a client reads from a reply, without its ids and times."""
    if reply.status_code != 200:
        return reply.status_code, reply.text[:300]
    if path in (CHAT, LEGACY):
        whole = reply_of(body, reply.text)
        counts = [(whole.get("usage") or {}).get(name) for name in ("prompt_tokens", "completion_tokens")]
        is_counted = not body.get("stream") or "stream_options" in body
        return list(map(said_by, whole["choices"])), counts if is_counted else None
    if path == RESPONSES:
        return said_in(events(reply.text)[-1]["response"] if body.get("stream") else reply.json())
    if path == "/v1/messages" and body.get("stream"):
        return [(event["type"], event.get("delta")) for event in events(reply.text) if event != "[DONE]"]
    if path == "/v1/models":
        return [model["id"] for model in reply.json()["data"]]
    if path == "/health":
        return 200
    kept = ("content", "stop_reason", "input_tokens", "tokens", "prompt", "text", "version")
    return {name: reply.json().get(name) for name in kept if name in bare.json()}


def said_by(choice):
    message = choice.get("message") or {"content": choice["text"]}
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    return message.get("content") or "", calls, choice["finish_reason"]


def test_the_proxy_serves_alike_what_the_server_serves(target, upstream, oracle):
    if target.name not in DIFFERENCES:
        pytest.skip("only for the real servers, as they are usually launched")
    assert len(REQUESTS) == 50
    served, different = [], {}
    with (
        proxy_in_process("--no-access-log", "--upstream", upstream) as url,
        client_for(url) as proxy,
        client_for(upstream) as server,
    ):
        for name, (method, path, fields) in REQUESTS.items():
            if name in FATAL.get(target.name, ()):
                continue
            body = fields and {"model": oracle.name} | fields
            if (bare := server.request(method, path, json=body)).status_code != 200:
                continue
            served.append(name)
            own, theirs = (meaning(path, body, reply, bare) for reply in (proxy.request(method, path, json=body), bare))
            if own != theirs:
                different[name] = {"proxy": own, "server": theirs}
    print(f"\n{target.name} serves {len(served)} of them", *different.items(), sep="\n")
    assert len(served) >= FEWEST_SERVED.get(target.name, 40)
    assert different.keys() == DIFFERENCES[target.name].keys()
