"""The fields of each server's requests, from its own schema or source, each with a value that asks for something."""

import ast
import re

from tests.support.serving import SERVERS, installed
from tests.support.wire import CHAT, LEGACY
from tests.zoo.cases import SCHEMA
from tests.zoo.scripts import TOOLS

_SCHEMAS = {CHAT: "ChatCompletionRequest", LEGACY: "CompletionRequest", "/generate": "GenerateReqInput"}
# The walk sets these itself.
_GIVEN = {"model", "messages", "prompt", "text", "logprobs", "return_logprob", "sampling_params"}
_BY_TYPE = {"integer": 2, "number": 0.5, "string": "a", "array": [], "object": {}}
_IDS = [575, 510, 490]
SAMPLES = {
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "logprob_token_ids", "token_ids_logprob"), _IDS),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_new_tokens", "n_predict", "min_tokens"), 3),
    **dict.fromkeys(("regex", "stop_regex"), " of"),
    **dict.fromkeys(("repetition_penalty", "repeat_penalty", "dry_base", "length_penalty"), 1.2),
    **dict.fromkeys(("grammar", "ebnf"), 'root ::= "Red"'),
    "input_ids": _IDS,
    "temperature": 0.02,
    "stop": [" of"],
    "bad_words": ["The"],
    "logit_bias": {"575": 100},
    "tools": TOOLS,
    "tool_choice": "none",
    "response_format": SCHEMA,
    "structured_outputs": {"choice": ["Red", "Blue"]},
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    "chat_template_kwargs": {"enable_thinking": True},
    "reasoning_effort": "none",
    "reasoning_format": "none",
    "documents": [{"title": "a", "text": "b"}],
    "vllm_xargs": {"a": 1},
    "custom_params": {"a": 1},
    "repetition_detection": {"max_pattern_size": 2, "min_count": 2},
    "samplers": ["top_k", "temperature"],
    "dry_sequence_breakers": ["\n"],
    "response_fields": ["content"],
    "lora": [],
    "id_slot": 0,
    "routed_dp_rank": 0,
    "disagg_prefill_dp_rank": 0,
    # These name other machines, or are the server's own between its processes.
    **dict.fromkeys(("bootstrap_host", "bootstrap_port", "bootstrap_room", "http_worker_ipc", "lora_id"), None),
    **{name: [] for name in ("image_data", "video_data", "audio_data", "encoder_urls")},
}


def fields_of(bench, path):
    if bench.setup.family == "llamacpp":
        found = _from_llamacpps_source(path)
    else:
        schemas = bench.upstream.get("/openapi.json").json()["components"]["schemas"]
        found = {name: _sample(said) for name, said in schemas[_SCHEMAS[path]]["properties"].items()}
    return {name: SAMPLES.get(name, value) for name, value in found.items() if name not in _GIVEN}


def sampling_params():
    """SGLang's schema has them as any object."""
    (source,) = SERVERS.glob("sglang/lib/*/site-packages/sglang/srt/sampling/sampling_params.py")
    (described,) = (
        node for node in ast.parse(source.read_text()).body if getattr(node, "name", "") == "SamplingParams"
    )
    kinds = {"bool": "boolean", "float": "number", "int": "integer", "str": "string", "Dict": "object"}
    found = {}
    for field in (node for node in described.body if isinstance(node, ast.AnnAssign)):
        kind = re.search("|".join(kinds), ast.unparse(field.annotation))
        default = field.value.value if isinstance(field.value, ast.Constant) else None
        found[field.target.id] = _sample({"type": kinds[kind[0]] if kind else "object", "default": default})
    internal = ("stop_strs", "stop_regex_strs", "stop_str_max_len", "stop_regex_max_len", "is_normalized")
    samples = SAMPLES | {"json_schema": '{"const": 1}', "structural_tag": None}
    return {name: samples.get(name, value) for name, value in found.items() if name not in internal}


def _sample(schema):
    kinds = [kind for kind in schema.get("anyOf", [schema]) if kind.get("type") != "null"]
    kind = next((kind for kind in kinds if kind.get("type") not in ("array", None)), kinds[0])
    if choices := kind.get("enum"):
        return choices[-1]
    return not schema.get("default") if kind.get("type") == "boolean" else _BY_TYPE.get(kind.get("type"), {})


def _from_llamacpps_source(path):
    folder = installed("source-llamacpp") / "vendor/llama.cpp/tools/server"
    schema = (folder / "server-schema.cpp").read_text()
    by_kind = {"bool": True, "num": 2, "str": "a", "json": True, "nested": {}}
    found = {name: by_kind[kind] for kind, name in re.findall(r'new field_(\w+)\("([\w.]+)"', schema)}
    found |= dict.fromkeys(re.findall(r'add_alias\("(\w+)"', schema), 2)
    found |= {
        name: 0.5 for name in found if re.search("_p$|probability|threshold|decay|target|eta$|multiplier|range", name)
    }
    found |= {name: [] for name in ("preserved_tokens", "grammar_triggers", "reasoning_budget_end_tags")}
    found |= {"json_schema": {"const": 1}, "reasoning_budget_end_tag": "a", "id_slot": 0, "cache_prompt": False}
    if path == CHAT:
        parsing = (folder / "server-common.cpp").read_text().partition("json oaicompat_chat_params_parse(")[2]
        read = re.findall(r'(?:json_value\(body, |body\.contains\()"(\w+)"', parsing.partition("\n}\n")[0])
        found = dict.fromkeys(read, 2) | {"parallel_tool_calls": False, "add_generation_prompt": False} | found
    return found
