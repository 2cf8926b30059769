"""For a request and a profile: the route, the repairs and the refusals.

An outcome reads `route: repairs`. `misses` names clauses that `--on-inexact mark` would let pass, and `refused` one
that nothing does; each comes with the field at fault. `marks` names those that a reply without logprobs is sent with.
"""

import pytest

from logparity_contract.errors import Unsupported
from logparity_contract.requests import SMALLEST_TOP_P, ChatRequest, CompletionRequest
from logparity_contract.sampling import NEUTRAL_SAMPLING
from logparity_proxy.config import Policy
from logparity_proxy.planning.planner import make_plan
from tests.planning.profiles import PROFILES

HELLO = [{"role": "user", "content": "Hello"}]
BEGUN = [*HELLO, {"role": "assistant", "content": "Well"}]
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
BAN = {"7": -100.0}
JSON = {"type": "json_object"}


def text(**fields):
    return {"prompt": "Hi"} | fields


def chat(**fields):
    return {"messages": HELLO} | fields


def plan_for(profile, body, **policy):
    request = (ChatRequest if "messages" in body else CompletionRequest).from_json(body)
    bias = {7: -100.0} if "logit_bias" in body else {}
    return make_plan(request, bias, PROFILES[profile], Policy(**policy))


def outcome(profile, body, **policy):
    try:
        plan = plan_for(profile, body, **policy)
    except Unsupported as refusal:
        return f"refused {refusal.clause} {refusal.param}"
    misses = "".join(f"; misses {miss.clause} {miss.param}" for miss in plan.misses)
    misses += "".join(f"; marks {clause}" for clause in plan.marks)
    return f"{plan.strategy.name.lower()}: {', '.join(plan.repairs) or 'none'}{misses}"


WITHOUT_VALUES = [
    ("raw", text(logit_bias={" cat": -100}), "tokens: rewrite-bias, rebuild"),
    ("raw", text(n=2, stream=True), "tokens: rebuild, fan-out"),
    ("raw", text(prompt=["a", "b"], stream=True), "tokens: rebuild, fan-out"),
    ("raw", text(echo=True), "tokens: rebuild"),
    ("raw", text(max_tokens=0), "tokens: rebuild"),
    ("raw", text(return_token_ids=True), "tokens: rebuild"),
    ("logits, cannot score", text(), "tokens: rebuild"),
    ("raw", chat(tools=TOOLS), "chat: rebuild"),
    ("raw", chat(messages=BEGUN), "tokens: rebuild"),
    ("raw", chat(add_generation_prompt=False), "chat: rebuild"),
    ("no stop ids", text(stop_token_ids=[7]), "tokens: rebuild"),
    ("stops do not wait", text(stop=["a"], min_tokens=2), "tokens: rebuild"),
    ("ended by top_k", text(top_k=2), "tokens: rebuild; misses F1 top_k"),
    ("own fields", text(image_data=["a"]), "tokens: rebuild; misses F1 image_data"),
    ("own fields", text(image_data=[]), "tokens: rebuild"),
]
CHAT_ROUTES = [
    ("raw", chat(logprobs=True), "tokens: rebuild"),
    ("raw", chat(logprobs=True, messages=BEGUN), "tokens: rebuild"),
    ("raw", chat(logprobs=True, tools=TOOLS), "chat: rebuild"),
    ("raw", chat(logprobs=True, messages=IMAGE), "chat: rebuild"),
    ("raw", chat(logprobs=True, vendor_field=1), "chat: rebuild"),
    ("simple chat", chat(logprobs=True), "tokens: rebuild"),
    ("simple chat", chat(logprobs=True, messages=BEGUN), "tokens: rebuild"),
    ("simple chat", chat(logprobs=True, messages=[HELLO[0] | {"name": "a"}]), "chat: rebuild"),
    ("thinks", chat(), "chat: rebuild"),
    ("thinks", chat(logprobs=True, stream=True), "tokens: rebuild"),
    ("thinks", chat(logprobs=True, tools=TOOLS, stream=True), "tokens: rebuild"),
    ("thinks", chat(logprobs=True, tools=TOOLS, tool_choice="required"), "chat: rebuild"),
    ("thinks", chat(logprobs=True, response_format=JSON), "chat: rebuild"),
    ("thinks", chat(presence_penalty=1), "tokens: rebuild, emulate-penalties"),
    ("thinks", chat(presence_penalty=1, response_format=JSON), "chat: rebuild; marks F5"),
    ("free tools", chat(logprobs=True, tools=TOOLS), "chat: rebuild"),
    ("free tools", chat(logprobs=True, tools=TOOLS, tool_choice="required"), "chat: rebuild, rescore"),
    ("tools may be bound", chat(logprobs=True, tools=TOOLS), "chat: rebuild, rescore"),
    ("cannot force calls", chat(tools=TOOLS, tool_choice="required"), "chat: rebuild; misses F1 tool_choice"),
    ("processed, unknown defaults", chat(logprobs=True), "chat: rebuild, rescore"),
    ("no template", chat(logprobs=True), "refused C1 messages"),
    ("no chat route", chat(logprobs=True, tools=TOOLS), "refused F1 tools"),
    ("no chat route", chat(logprobs=True, messages=IMAGE), "refused F1 messages"),
    ("chat route without values", chat(logprobs=True, tools=TOOLS), "chat: rebuild, rescore"),
    ("chat route without tokens", chat(logprobs=True, tools=TOOLS), "refused C3 logprobs"),
    ("chat route without tokens", chat(tools=TOOLS, n=2, stream=True), "chat: rebuild, fan-out"),
    ("chat route ignores top_k", chat(logprobs=True, top_k=3), "tokens: rebuild"),
    ("chat route ignores top_k", chat(logprobs=True, top_k=3, tools=TOOLS), "chat: rebuild; misses F1 top_k"),
    ("streams lose entries", text(logprobs=1, stream=True), "tokens: rebuild, replay-stream"),
    ("streams lose entries", chat(logprobs=True, tools=TOOLS, stream=True), "chat: rebuild, replay-stream"),
    ("streams lose entries", text(n=2, stream=True), "tokens: rebuild, fan-out"),
]
RAW_VALUES = [
    ("raw", text(logprobs=1, temperature=0.5, top_p=0.5, logit_bias=BAN), "tokens: rebuild"),
    ("tempered", text(logprobs=1, temperature=0.5), "tokens: rebuild, rescore"),
    ("tempered", text(logprobs=1, temperature=0), "tokens: rebuild"),
    ("tempered", text(logprobs=1, temperature=1, top_p=0.5), "tokens: rebuild"),
    ("tempered", text(logprobs=1, temperature=0, logit_bias=BAN), "tokens: rebuild, rescore"),
    ("tempered", text(logprobs=1, temperature=0, presence_penalty=1), "tokens: rebuild, rescore"),
    ("tempered", text(logprobs=1, response_format=JSON), "tokens: rebuild, rescore"),
    ("tempered", text(logprobs=1, min_tokens=2), "tokens: rebuild, rescore"),
    ("tempered", text(logprobs=1, temperature=0.5, max_tokens=0), "tokens: rebuild"),
    ("tempered", chat(logprobs=True, temperature=0.5, messages=IMAGE), "chat: rebuild; misses V1 logprobs"),
    ("tempered, sees", chat(logprobs=True, temperature=0.5, messages=IMAGE), "chat: rebuild, rescore"),
    (
        "tempered, sees without ids",
        chat(logprobs=True, temperature=0.5, messages=IMAGE),
        "chat: rebuild; misses V1 logprobs",
    ),
    (
        "tempered, sees, scorer",
        chat(logprobs=True, temperature=0.5, messages=IMAGE),
        "chat: rebuild; misses V1 logprobs",
    ),
    ("sees on the token route", chat(logprobs=True, messages=IMAGE), "tokens: rebuild"),
    ("tempered, cannot score", text(logprobs=1, temperature=0.5), "tokens: rebuild; misses V1 logprobs"),
    ("tempered, scorer", text(logprobs=1, temperature=0.5), "tokens: rebuild, rescore, scorer=local"),
    ("tempered, scorer", text(logprobs=1, temperature=0), "tokens: rebuild, scorer=local"),
    ("tempered, inexact scorer", text(logprobs=1, temperature=0.5), "tokens: rebuild; misses V1 logprobs"),
    ("processed", text(logprobs=1), "tokens: rebuild"),
    ("processed", text(logprobs=1, top_k=5), "tokens: rebuild, rescore"),
    ("processed, unknown defaults", text(logprobs=1), "tokens: rebuild, rescore"),
    ("logits", text(logprobs=1, temperature=0), "tokens: rebuild, rescore"),
    ("logits, cannot score", text(logprobs=1), "refused V1 logprobs"),
    ("five alternatives", text(logprobs=5), "tokens: rebuild"),
    ("five alternatives", text(logprobs=6), "tokens: rebuild; misses L1 logprobs"),
    ("five alternatives", chat(logprobs=True, top_logprobs=6), "tokens: rebuild; misses C1 top_logprobs"),
    ("five alternatives", text(prompt_logprobs=6), "tokens: rebuild; misses C5 prompt_logprobs"),
]
TEMPERED, SAMPLED = (text(logprobs=1, temperature=0.5, logprobs_mode=mode) for mode in ("temperature", "sampling"))
MODES = [
    ("every mode", TEMPERED | {"top_p": 0.5}, "tokens: rebuild"),
    ("every mode", SAMPLED | {"top_p": 0.5}, "tokens: rebuild"),
    ("every mode", TEMPERED | {"temperature": 0.001}, "tokens: rebuild"),
    ("raw", TEMPERED, "tokens: rebuild; misses V7 logprobs_mode"),
    ("raw", TEMPERED | {"temperature": 0}, "tokens: rebuild"),
    ("tempered", TEMPERED | {"top_p": 0.5}, "tokens: rebuild"),
    ("tempered", TEMPERED | {"logit_bias": BAN}, "tokens: rebuild; misses V7 logprobs_mode"),
    ("tempered", TEMPERED | {"temperature": 0.001}, "tokens: rebuild; misses V7 temperature"),
    ("tempered", TEMPERED | {"temperature": 1, "logit_bias": BAN}, "tokens: rebuild, rescore"),
    ("tempered", SAMPLED, "tokens: rebuild"),
    ("tempered", SAMPLED | {"top_p": 0.5}, "tokens: rebuild; misses V7 logprobs_mode"),
    ("processed", SAMPLED | {"top_p": 0.5}, "tokens: rebuild"),
    ("processed", TEMPERED, "tokens: rebuild"),
    ("processed, unknown defaults", TEMPERED, "tokens: rebuild; misses V7 logprobs_mode"),
    ("logits", TEMPERED, "refused V7 logprobs_mode"),
]
ECHO = text(logprobs=1, echo=True)
PROMPT_SCORES = [
    ("raw", ECHO, "tokens: rebuild"),
    ("raw", ECHO | {"max_tokens": 0}, "tokens: rebuild, score-prompt"),
    ("raw", ECHO | {"stream": True}, "tokens: rebuild, score-prompt"),
    ("raw", ECHO | {"n": 2}, "tokens: rebuild, fan-out, score-prompt"),
    ("raw", chat(prompt_logprobs=1, tools=TOOLS), "chat: rebuild"),
    ("raw", chat(prompt_logprobs=1, messages=IMAGE, n=2), "chat: rebuild, fan-out"),
    ("streams lose entries", chat(prompt_logprobs=1, tools=TOOLS), "chat: rebuild, score-prompt"),
    ("scores apart", ECHO, "tokens: rebuild, score-prompt"),
    ("scores apart", chat(prompt_logprobs=1, messages=IMAGE), "refused C5 prompt_logprobs"),
    ("cannot score", ECHO, "refused L3 echo"),
    ("cannot score", text(prompt_logprobs=0), "refused C5 prompt_logprobs"),
    ("tempered, inexact scorer", ECHO, "tokens: rebuild, score-prompt, scorer=remote; misses L3 echo"),
]
GREEDY_BAN, PENALIZED = text(logit_bias=BAN, temperature=0), text(presence_penalty=1)
EMULATION = [
    ("no bias", GREEDY_BAN, "tokens: rebuild, emulate-bias"),
    ("no bias", GREEDY_BAN | {"presence_penalty": 1}, "tokens: rebuild, emulate-bias"),
    ("no bias", GREEDY_BAN | {"max_tokens": 0}, "tokens: rebuild"),
    ("no bias", GREEDY_BAN | {"temperature": 1}, "tokens: rebuild; misses B1 logit_bias"),
    ("no bias", GREEDY_BAN | {"response_format": JSON}, "tokens: rebuild; misses B1 logit_bias"),
    ("no bias", GREEDY_BAN | {"repetition_penalty": 1.2}, "tokens: rebuild; misses B1 logit_bias"),
    ("no bias", chat(logit_bias=BAN, temperature=0, tools=TOOLS), "chat: rebuild; misses B1 logit_bias"),
    ("no bias", PENALIZED, "tokens: rebuild, emulate-penalties"),
    ("no bias", PENALIZED | {"top_p": 0.5}, "tokens: rebuild; marks F5"),
    ("no bias", PENALIZED | {"top_p": 0.5, "logprobs": 0}, "tokens: rebuild; misses F5 presence_penalty"),
    ("no bias", text(presence_penalty=-1, logprobs=0), "tokens: rebuild; misses F5 presence_penalty"),
    ("no bias", text(presence_penalty=0), "tokens: rebuild"),
    ("unknown split, no bias", GREEDY_BAN, "tokens: rebuild; misses B1 logit_bias"),
    ("other penalties", PENALIZED | {"top_p": 0.5}, "tokens: rebuild, emulate-penalties"),
    ("other penalties", text(logit_bias=BAN), "tokens: rebuild"),
    (
        "other penalties",
        SAMPLED | PENALIZED,
        "tokens: rebuild; misses F5 presence_penalty; misses V7 logprobs_mode",
    ),
]
FIELDS = [
    ("raw", text(truncate_prompt_tokens=2), "refused F5 truncate_prompt_tokens"),
    ("raw", text(logprobs=0, logprob_token_ids=[1]), "tokens: rebuild, score-tokens"),
    ("scores alone", text(logprobs=0, stream=True), "tokens: rebuild"),
    (
        "scores alone",
        text(logprobs=0, logprob_token_ids=[1], stream=True),
        "tokens: rebuild, score-tokens, replay-stream",
    ),
    ("cannot score", text(logprobs=0, logprob_token_ids=[1]), "refused V9 logprob_token_ids"),
    ("raw", text(logprobs=100), "tokens: rebuild; misses L1 logprobs"),
    ("lists all", text(prompt_logprobs=0), "tokens: rebuild, find-ranks"),
    ("lists all", text(logprobs=0, logprobs_mode="temperature", temperature=0.5), "tokens: rebuild, temper"),
    ("tempered, tempers", text(logprobs=0, logprobs_mode="temperature", temperature=0.5), "tokens: rebuild"),
    (
        "tempered, tempers",
        text(logprobs=0, logprobs_mode="temperature", temperature=0.5, logit_bias=BAN),
        "tokens: rebuild, rescore, temper",
    ),
    ("raw", text(use_beam_search=True), "refused F5 use_beam_search"),
    ("raw", text(use_beam_search=False), "tokens: rebuild"),
    ("raw", text(best_of=2), "tokens: rebuild; misses F1 best_of"),
    ("raw", text(best_of=2, n=2), "tokens: rebuild, fan-out"),
    ("raw", chat(echo=True), "refused F5 echo"),
    ("raw", chat(logprobs=True, include_reasoning=False), "refused C3 include_reasoning"),
    ("raw", chat(include_reasoning=False), "chat: rebuild"),
    ("ignores min_p", text(min_p=0.1), "tokens: rebuild; misses F1 min_p"),
    ("ignores min_p", text(min_p=0), "tokens: rebuild"),
    ("garbles drafts", text(logprobs=0), "tokens: rebuild; misses F5 temperature"),
    ("garbles drafts", text(logprobs=0, temperature=0), "tokens: rebuild"),
    ("garbles drafts", text(logprobs=0, max_tokens=1), "tokens: rebuild"),
    ("garbles drafts", text(), "tokens: rebuild"),
    ("no ids", text(return_token_ids=True), "tokens: rebuild; misses T3 return_token_ids"),
    ("unknown split", text(prompt=[1, 2]), "refused L4 prompt"),
    ("unknown split", text(), "tokens: rebuild"),
    ("chat only", text(), "refused L4 prompt"),
    ("text only", chat(messages=IMAGE), "refused F1 messages"),
]
UNKNOWN_FACTS = [
    ("unknown", text(), "tokens: rebuild"),
    ("unknown", text(logprobs=1, stream=True), "tokens: rebuild, replay-stream, rescore"),
    ("unknown", text(logit_bias=BAN, temperature=0), "tokens: rebuild; misses B1 logit_bias"),
    ("unknown", text(return_token_ids=True), "tokens: rebuild; misses T3 return_token_ids"),
    ("unknown", text(prompt=[1, 2]), "refused L4 prompt"),
    ("unknown", chat(logprobs=True), "refused C3 logprobs"),
]


@pytest.mark.parametrize(
    ("profile", "body", "expected"),
    WITHOUT_VALUES + CHAT_ROUTES + RAW_VALUES + MODES + PROMPT_SCORES + EMULATION + FIELDS + UNKNOWN_FACTS,
)
def test_outcome(profile, body, expected):
    assert outcome(profile, body) == expected


@pytest.mark.parametrize(
    ("policy", "profile", "body", "expected"),
    [
        ({"allows_scoring": False}, "raw", text(logprobs=1, temperature=0.5), "tokens: rebuild"),
        ({"allows_scoring": False}, "raw", text(logit_bias=BAN), "refused F2 logit_bias"),
        ({"allows_scoring": False}, "raw", ECHO, "refused L3 echo"),
        ({"allows_scoring": False}, "raw", text(prompt_logprobs=0), "refused C5 prompt_logprobs"),
        ({"allows_scoring": False}, "raw", text(logprobs=0, logit_bias=BAN), "refused F2 logit_bias"),
        ({"allows_scoring": False}, "raw", chat(logprobs=True, tools=TOOLS), "refused F2 tools"),
        ({"pins_sampling": True}, "processed, unknown defaults", chat(logprobs=True), "tokens: rebuild"),
        ({"pins_sampling": True}, "processed, unknown defaults", TEMPERED, "tokens: rebuild"),
        ({"mode": "temperature"}, "tempered", text(logprobs=1, temperature=0.5), "tokens: rebuild"),
        ({"mode": "temperature"}, "tempered", TEMPERED | {"logprobs_mode": "raw"}, "tokens: rebuild, rescore"),
    ],
)
def test_outcome_under_a_policy(policy, profile, body, expected):
    assert outcome(profile, body, **policy) == expected


@pytest.mark.parametrize(
    ("profile", "body", "sent"),
    [
        ("raw", text(top_p=0.5, vendor_field=1), NEUTRAL_SAMPLING | {"top_p": 0.5, "vendor_field": 1}),
        ("raw", text(logit_bias={" cat": -100}), NEUTRAL_SAMPLING | {"logit_bias": BAN}),
        ("raw", text(logprobs=1, top_p=0.5), NEUTRAL_SAMPLING | {"top_p": 0.5}),
        ("ignores min_p", text(min_p=0), NEUTRAL_SAMPLING),
        ("no bias", GREEDY_BAN | {"presence_penalty": 1}, NEUTRAL_SAMPLING | {"temperature": 0}),
        ("no bias", text(logit_bias=BAN), NEUTRAL_SAMPLING),
        ("tempered", TEMPERED | {"top_k": 1}, NEUTRAL_SAMPLING | {"temperature": 0.5, "top_p": SMALLEST_TOP_P}),
    ],
)
def test_the_fields_that_reach_the_server(profile, body, sent):
    assert plan_for(profile, body).fields == sent | {"max_tokens": 16}


@pytest.mark.parametrize(
    ("fields", "own_stops"),
    [
        ({"logprobs": True, "stream": True, "tools": TOOLS}, True),
        ({"logprobs": True, "stream": True}, False),
        ({"logprobs": True, "tools": TOOLS}, False),
        ({"stream": True, "tools": TOOLS}, False),
    ],
)
def test_a_stop_string_is_kept_from_a_server_that_would_garble_a_call(fields, own_stops):
    assert plan_for("stops garble calls", chat(stop=["a"], **fields)).own_stops is own_stops


def test_options_for_the_prompt_cache_cost_no_rescore():
    usual = chat(logprobs=True, **NEUTRAL_SAMPLING)
    assert "rescore" in outcome("processed, unknown defaults", usual | {"vendor_field": 1})
    assert "rescore" not in outcome("processed, unknown defaults", usual | {"prompt_cache_options": {"ttl": "30m"}})


@pytest.mark.parametrize(("fields", "cause"), [({}, "penalties"), ({"logit_bias": BAN}, "penalties, bias")])
def test_penalties_that_go_in_as_a_bias_are_refused_by_the_callers_own_fields(fields, cause):
    body = text(logprobs=1, temperature=0, presence_penalty=0.5, **fields)
    (miss,) = plan_for("biased, cannot score", body).misses
    assert f"values change with {cause} (clause V1)" in miss.message
