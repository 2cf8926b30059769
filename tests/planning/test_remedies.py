"""Whatever a plan refuses, on any profile, each remedy that it names is applied and must lift that refusal."""

import random
from dataclasses import replace

import pytest

from logparity_contract.errors import InvalidRequest, Unsupported
from logparity_contract.requests import ChatRequest, CompletionRequest
from logparity_proxy.config import Policy
from logparity_proxy.planning.planner import make_plan
from tests.planning.profiles import PROFILES, RAW
from tests.planning.test_planner import BAN, IMAGE, JSON, TOOLS, chat, text
from tests.support.remedies import changed_request, ways_in

FIELDS = [
    *({"temperature": value} for value in (0, 0.001, 0.5, 0.5)),
    *({"logprobs_mode": mode} for mode in ("temperature", "sampling")),
    *({"top_p": 0.5}, {"top_k": 2}, {"min_p": 0.1}, {"presence_penalty": 1}, {"repetition_penalty": 1.1}),
    *({"logit_bias": BAN}, {"response_format": JSON}, {"min_tokens": 1}, {"vendor_field": 1}, {"best_of": 2}),
    *({"prompt_logprobs": 10}, {"return_token_ids": True}, {"logprob_token_ids": [1]}, {"echo": True}),
    *({"truncate_prompt_tokens": 2}, {"prompt_embeds": "a"}, {"include_reasoning": False}),
]
BODIES = [text(), text(logprobs=10), text(prompt=[1], logprobs=0), chat(), chat(logprobs=True, top_logprobs=10)]
BODIES += [chat(logprobs=True, messages=IMAGE), chat(logprobs=True, tools=TOOLS, tool_choice="required")]
POLICIES = [Policy(), Policy(), Policy(allows_scoring=False)]

OPTIONS = {
    "start the proxy with --sampling-defaults openai": {"pins_sampling": True},
    "start it without --no-scoring and --no-steering": {"allows_scoring": True},
    "start the proxy without --no-scoring and --no-steering": {"allows_scoring": True},
    "use --on-inexact mark": {"marks_inexact": True},
}
SERVERS = {
    "give --scorer the same weights": lambda p: replace(p, scoring=replace(p.scoring, exact=True)),
    "use a backend that can score with images, such as the engine": lambda p: PROFILES["sees"],
    "start the proxy without --scorer": lambda p: replace(p, scoring=replace(p.scoring, delegate=None)),
    "pass --tokenizer": lambda p: replace(p, tokens=replace(p.tokens, knows_prompts=True)),
    "launch it without speculation": lambda p: replace(p, sampler=replace(p.sampler, garbles_drafts=False)),
    "use a backend that has it; GET /capabilities lists what this one does": lambda p: RAW,
}


def refusals_of(body, profile, policy):
    request = (ChatRequest if "messages" in body else CompletionRequest).from_json(body)
    try:
        misses = make_plan(request, {7: -100.0} if "logit_bias" in body else {}, profile, policy).misses
    except Unsupported as refusal:
        return [refusal]
    return [] if policy.marks_inexact else misses


def follow(body, profile, policy, seen):
    """A request may have several faults, so one remedy may lead to the next. None may come twice."""
    for refusal in refusals_of(body, profile, policy)[:1]:
        said = refusal.message, refusal.param
        assert said not in seen, (body, seen)
        for way in ways_in(refusal.message):
            if way in OPTIONS:
                follow(body, profile, replace(policy, **OPTIONS[way]), [*seen, said])
            elif way in SERVERS:
                follow(body, SERVERS[way](profile), policy, [*seen, said])
            else:
                follow(changed_request(body, way, refusal.param), profile, policy, [*seen, said])


@pytest.mark.parametrize("name", PROFILES)
def test_every_remedy_lifts_its_refusal(name):
    chance, refused = random.Random(0), 0
    for _ in range(600):
        body, policy = dict(chance.choice(BODIES)), chance.choice(POLICIES)
        for fields in chance.sample(FIELDS, chance.randint(0, 3)):
            body |= fields
        try:
            refused += bool(refusals_of(body, PROFILES[name], policy))
        except InvalidRequest:
            continue
        follow(body, PROFILES[name], policy, [])
    assert refused > 100
