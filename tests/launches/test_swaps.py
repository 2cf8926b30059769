"""Behind nginx and under traffic, another model, tokenizer, template or parser takes over one served name."""

import json
import shutil
import threading
import time
from contextlib import ExitStack, contextmanager

import pytest

from tests.launches.gateway import nginx
from tests.live.targets import launched
from tests.support.serving import client_for, free_port, proxy_in_process, wait_until
from tests.support.wire import CHAT, LEGACY, reply_of
from tests.zoo.cases import FRANCE, user
from tests.zoo.servers import model_folder

GREEDY = {"model": "m", "temperature": 0, "max_tokens": 24}
REQUESTS = [
    (CHAT, GREEDY | {"messages": [user(FRANCE)], "logprobs": True}),
    (
        CHAT,
        GREEDY
        | {"messages": [user(FRANCE)], "logprobs": True, "stream": True, "stream_options": {"include_usage": True}},
    ),
    (LEGACY, GREEDY | {"prompt": "The capital of France", "logprobs": 1}),
]
OPENING = "{{- '<|im_start|>system\\nBe brief.<|im_end|>\\n' }}"


def said_in(request, text):
    """With the prompt's length, which shows a tokenizer or a template."""
    reply = reply_of(request, text)
    (choice,) = reply["choices"]
    message = choice.get("message") or {"content": choice["text"]}
    parts = message.get("reasoning") or message.get("reasoning_content"), message.get("content")
    return *((part or "").strip() for part in parts), reply["usage"]["prompt_tokens"]


def spelled_in(request, text):
    listed = reply_of(request, text)["choices"][0]["logprobs"]
    return "".join(listed.get("tokens") or [entry["token"] for entry in listed["content"]])


@contextmanager
def traffic(url):
    """Yields a list that grows by the time, the place in `REQUESTS` and the response of each request."""
    results, is_over = [], threading.Event()

    def send(place):
        with client_for(url) as proxy:
            while not is_over.wait(0.05):
                response = proxy.post(REQUESTS[place][0], json=REQUESTS[place][1])
                results.append((time.monotonic(), place, response))

    threads = [threading.Thread(target=send, args=(place,)) for place in range(len(REQUESTS))]
    for thread in threads:
        thread.start()
    try:
        yield results
    finally:
        is_over.set()
        for thread in threads:
            thread.join()


def served(results):
    return [
        (at, place, one) for at, place, one in list(results) if one.status_code == 200 and '"error"' not in one.text
    ]


def on_the_bare_server(url):
    with client_for(url, headers={"connection": "close"}) as bare:
        plain = [(path, {k: v for k, v in request.items() if k != "logprobs"}) for path, request in REQUESTS]
        return [said_in(request, bare.post(path, json=request).text) for path, request in plain]


def seconds_until_served(results, truth, since):
    """Every reply must be the new server's, and spelled by its entries."""
    wait_until(lambda: all(sum(place == one[1] for one in served(results)) > 10 for place in range(len(REQUESTS))), 120)
    for _, place, response in served(results):
        request = REQUESTS[place][1]
        assert said_in(request, response.text) == truth[place]
        assert all(part in spelled_in(request, response.text) for part in truth[place][:2])
    failures = [at for at, *_ in set(results) - set(served(results))]
    return max([served(results)[0][0], *failures]) - since


def swap_under_traffic(server, launches, tmp_path):
    """Each of `launches` is a name and flags, and takes the place of the one before."""
    port, before = free_port(), None
    with ExitStack() as stack:
        gateway = stack.enter_context(nginx(port, tmp_path))
        for name, flags in launches:
            with launched(server, flags, port=port) as url:
                is_up = time.monotonic()
                if before is None:
                    proxy = stack.enter_context(proxy_in_process("--upstream", gateway, "--no-access-log"))
                    results = stack.enter_context(traffic(proxy))
                truth = on_the_bare_server(url)
                assert truth != before, f"the {name} changes nothing"
                print(f"\n{server}, {name}: right from {seconds_until_served(results, truth, is_up):.1f} s on")
                before = truth
            wait_until(lambda results=results: results[-1][2].status_code != 200)
            time.sleep(0.5)  # for the last replies of the server that has ended
            results.clear()


def other_template(tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text(OPENING + (model_folder("thinker") / "chat_template.jinja").read_text())
    return path


@pytest.mark.server("llamacpp")
def test_on_llamacpp(tmp_path):
    def launches():
        flags = ["-a", "m", "--jinja", "-m", model_folder("thinker") / "model.gguf"]
        yield "first launch", flags
        yield "parser", (flags := [*flags, "--reasoning-format", "none"])
        yield "template", (flags := [*flags, "--chat-template-file", other_template(tmp_path)])
        yield "tokenizer", [*flags, "--override-kv", "tokenizer.ggml.add_bos_token=bool:true"]
        yield "model", ["-a", "m", "--jinja", "-m", model_folder("pieces") / "model.gguf"]

    swap_under_traffic("llamacpp", launches(), tmp_path)


@pytest.mark.server("vllm")
def test_on_vllm(tmp_path):
    """All come from one folder, so that the list of models shows nothing."""

    def launches():
        folder = shutil.copytree(model_folder("thinker"), tmp_path / "model")
        flags = ["--model", folder, "--served-model-name", "m", "--kv-cache-memory-bytes", "50000000"]
        yield "first launch", [*flags, "--reasoning-parser", "qwen3"]
        yield "parser", flags
        yield "template", (flags := [*flags, "--chat-template", other_template(tmp_path)])
        definition = json.loads((folder / "tokenizer.json").read_text())
        definition["model"]["merges"] = [pair for pair in definition["model"]["merges"] if "".join(pair) != "\u0120of"]
        (folder / "tokenizer.json").write_text(json.dumps(definition))
        yield "tokenizer", flags
        shutil.rmtree(folder)
        shutil.copytree(model_folder("pieces"), folder)
        yield "model", flags[:-2]

    swap_under_traffic("vllm", launches(), tmp_path)
