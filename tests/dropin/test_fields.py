"""Walks every field of a server's own request schema, with and without logprobs, whole and streamed.

Each that the bare server takes is honoured or refused by name, and no key of the bare reply is missing from ours.
"""

import httpx
import pytest

from tests.dropin.asking import FRANCE, documents_of
from tests.dropin.schemas import fields_of, sampling_params
from tests.support.serving import answers
from tests.support.wire import CHAT, LEGACY, fold
from tests.zoo.verifying import messages_of

# Without logprobs only these may be refused: the server would drop them or be harmed, or they are about values.
REFUSED_WITHOUT_VALUES = {
    "best_of",
    "suffix",
    "n_cache_reuse",
    "top_logprobs",
    "return_sampling_mask",
    "return_entropy",
}
REFUSED_WITHOUT_VALUES |= {"return_flat_raw_top_logprobs", "return_flat_raw_output_top_logprobs"}
# The text may differ by these: for C6, since the server drops the field, or since temperature comes first (F5).
# Under `reasoning_format` a stream is replayed from the whole reply, which b9222 begins with an empty thought.
REPAIRED = {
    "vllm": set(),
    "sglang": {"continue_final_message"},
    "llamacpp": {
        "echo",
        "continue_final_message",
        "add_generation_prompt",
        "xtc_probability",
        "dynatemp_range",
        "reasoning_format",
    },
}
# These hold entries, whose shape is the contract's, or a key for each token.
_ENTRIES = ("logprobs", "prompt_logprobs")
# SGLang fills these only where its cache was of use.
_OF_THE_CACHE = ("usage.prompt_tokens_details.cached_tokens", "meta_info.cached_tokens_details.")


def keys_in(value, above=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_in(item, above)}
    if not isinstance(value, dict):
        return set()
    inner = (keys_in(item, f"{above}{name}.") for name, item in value.items() if name not in _ENTRIES)
    return {above + name for name in value}.union(*inner)


def said_in(sent):
    if "meta_info" in (last := sent[-1][0] if isinstance(sent[-1], list) else sent[-1]):
        return last["text"], last["meta_info"]["finish_reason"]
    reply = fold(sent) if len(sent) > 1 else sent[0]
    return sorted(messages_of(reply))


def difference(bench, path, body, name, has_values):
    """None where all is well, and otherwise what is not."""
    try:
        bare = bench.upstream.post(path, json=body)
    except httpx.RemoteProtocolError:  # it has failed in mid-stream
        bare = httpx.Response(500)
    ours = bench.proxy.post(path, json=body)
    assert answers(f"{bench.upstream.base_url}/v1/models"), f"{name} has ended the server"
    if bare.status_code != 200 or '"error"' in bare.text:
        return None if ours.status_code != 500 else ours.text
    if ours.status_code == 400 and name in str(ours.json()["error"]["param"]):
        return "refused" if has_values or name in REFUSED_WITHOUT_VALUES else ours.text
    if ours.status_code != 200 or '"error"' in ours.text:
        return ours.text[-300:]
    theirs, own = documents_of(bare), documents_of(ours)
    missing = keys_in(theirs) - keys_in(own)
    if missing := {key for key in missing if not (bench.setup.family == "sglang" and key.startswith(_OF_THE_CACHE))}:
        return f"lacks {sorted(missing)}"
    is_repaired = name in REPAIRED[bench.setup.family]
    return None if is_repaired or said_in(own) == said_in(theirs) else f"says {said_in(own)}, not {said_in(theirs)}"


def walk(bench, path, bodies, has_values):
    found = {name: difference(bench, path, body, name, has_values) for name, body in bodies.items()}
    refused = [name for name, outcome in found.items() if outcome == "refused"]
    faults = {name: outcome for name, outcome in found.items() if outcome not in (None, "refused")}
    print(f"\n{path}: {len(found)} fields, of which refused: {refused}")
    for fault in dict.fromkeys(faults.values()):
        print(*[name for name in faults if faults[name] == fault][:8], fault)
    assert len(found) > 20
    assert not len(faults)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("has_values", [False, True], ids=["text", "logprobs"])
@pytest.mark.parametrize("path", [CHAT, LEGACY])
def test_openais_routes(bench, path, has_values, stream):
    asked = FRANCE if path == CHAT else {"prompt": bench.oracle.render(FRANCE), "temperature": 0}
    asked = asked | {"model": "thinker", "max_tokens": 5, "seed": 1, "stream": stream}
    asked |= {"logprobs": True if path == CHAT else 1} if has_values else {}
    walk(bench, path, {name: asked | {name: value} for name, value in fields_of(bench, path).items()}, has_values)


@pytest.mark.server("sglang")
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("has_values", [False, True], ids=["text", "logprobs"])
def test_generate(bench, has_values, stream):
    sampling = {"temperature": 0, "max_new_tokens": 5}
    asked = {
        "text": bench.oracle.render(FRANCE),
        "sampling_params": sampling,
        "return_logprob": has_values,
        "stream": stream,
    }
    bodies = {name: asked | {name: value} for name, value in fields_of(bench, "/generate").items()}
    bodies["input_ids"]["text"] = None
    bodies |= {name: asked | {"sampling_params": sampling | {name: value}} for name, value in sampling_params().items()}
    walk(bench, "/generate", bodies, has_values)
