"""For each case, the fault that it exists to find. A fault wraps one method of the honest server."""

from dataclasses import replace
from functools import partial

import numpy as np

from tests.conformance import toy
from tests.conformance.sampler import Step
from tests.conformance.server import Server

FAULTS = {}


def faulty(case, **settings):
    method, wrapper, needs = FAULTS[case]
    return broken(method, wrapper, **(needs | settings))


def broken(method, wrapper, **settings):
    """`wrapper` gets the server, the honest method and that method's arguments."""
    server = Server(**settings)
    setattr(server, method, partial(wrapper, server, getattr(server, method)))
    return server


def fault(case, method, wrapper, **needs):
    FAULTS[case] = (method, wrapper, needs)


def on_request(case, method, change):
    fault(case, method, lambda server, honest, request: honest(change(request)))


def on_result(case, method, change, **needs):
    """`change` gets the honest result and the method's arguments."""
    fault(case, method, lambda server, honest, *arguments: change(honest(*arguments), *arguments), **needs)


def without(mapping, *names):
    return {name: value for name, value in mapping.items() if name not in names}


def reporting(case, change):
    def wrapper(server, honest, row, request, generated):
        return honest(change(server, row, request, generated), request, generated)

    fault(case, "reported", wrapper)


def dropped_from_streams(case, is_dropped):
    on_result(case, "chunks", lambda groups, _, r: [[x for x in group if not is_dropped(x, r)] for group in groups])


def all_for_the_first(is_swayed, shares, options, request):
    return {name: float(name == options[0]) for name in options} if is_swayed(request) else shares


def first_list_everywhere(steps):
    return [replace(step, top=steps[0].top) for step in steps]


def shifted(steps):
    """Values that belong to the position before."""
    moved = zip(steps[2:], steps[1:], strict=False)
    return [*steps[:2], *(replace(before, token=step.token) for step, before in moved)]


def is_fragment(token):
    return 128 <= token < 256


def pick_first(step, count):
    return replace(step, top=((step.token, step.value), *(pair for pair in step.top if pair[0] != step.token))[:count])


def unlisted(step):
    return step.top and step.token not in dict(step.top)


def stepped_differently(server, honest, ids, request):
    decoding = isinstance(request.get("prompt"), str) and len(ids) > len(server.encode(request["prompt"]))
    return honest(ids[1:] if decoding else ids, request)


def neighbours_temperature(server, row, request, generated):
    return row / min(other["temperature"] or 1 for other in server.in_flight)


def end_token_in_whole_replies(steps, sequence, request):
    return steps if request.get("stream") else sequence.steps


def swapped_entries(reply, request):
    if request.get("n") == 2 and not request.get("stream"):
        first, second = reply["choices"]
        first["logprobs"], second["logprobs"] = second["logprobs"], first["logprobs"]
    return reply


def error_as_event(answer, path, request):
    return (200, [answer[1]]) if answer[0] == 400 and request.get("stream") else answer


def as_the_users(request):
    return request | {"messages": [message | {"role": "user"} for message in request["messages"]]}


def reusing_a_like_prompt(server, honest, request):
    ids, earlier = honest(request), getattr(server, "cached", [])
    server.cached = ids
    return earlier if len(earlier) > len(ids) > 256 and earlier[-256:] == ids[-256:] else ids


def with_options(change):
    return lambda reply, _: {"options": [option | change(option) for option in reply["options"]]}


reporting("V1.temperature", lambda s, row, r, _: row / (r["temperature"] or 1))
reporting("V1.temperature-completions", lambda s, row, r, _: row / (("prompt" in r and r["temperature"]) or 1))
reporting("V1.top-p", lambda s, row, r, _: s.truncated(row, r))
reporting("V1.bias", lambda s, row, r, _: s.biased(row, r))
reporting("V1.penalties", lambda s, row, r, generated: s.penalised(row, r, generated))
on_result("V1.mass", "reported", lambda values, *_: values / np.log(10))
fault("V1.context", "logits", stepped_differently)
on_result("V1.echo", "score", lambda steps, *_: shifted(steps))
fault("V1.reference", "logits", lambda s, honest, ids, r: honest([toy.USER, *ids], r))
on_result("V2.positions", "steps", lambda steps, *_: first_list_everywhere(steps))
on_result(
    "V2.positions-stream", "chunks", lambda gs, _, r: list(map(first_list_everywhere, gs)) if "messages" in r else gs
)
on_result("V2.count", "step", lambda step, *_: replace(step, top=step.top[:-1] + step.top[:1]))
on_result("V2.order", "step", lambda step, _, __, count: pick_first(step, count) if not unlisted(step) else step)
on_result("V2.displaced", "step", lambda s, *_: replace(s, top=(*s.top[:-1], (s.token, s.value))) if unlisted(s) else s)
on_result("V3.same-float", "step", lambda step, *_: replace(step, value=round(step.value, 5)))
on_result("V3.unlikely", "step", lambda step, *_: replace(step, value=step.top[-1][1]) if unlisted(step) else step)
on_result("V4.range", "step", lambda step, *_: replace(step, value=-9999.0) if unlisted(step) else step)
on_result("V5.chat", "chunks", lambda groups, _, r: groups[:1] * ("messages" in r) + groups)
on_result("V5.completions", "chunks", lambda groups, _, r: groups["prompt" in r :])
dropped_from_streams("V5.fragments", lambda step, r: "messages" in r and is_fragment(step.token))
on_result("V5.held-back", "chunks", lambda groups, *_: [group[-1:] for group in groups])
on_result(
    "V5.stop", "chat_steps", lambda steps, s, r: end_token_in_whole_replies(steps, s, r) if "stop" in r else steps
)
on_result("V5.end", "chat_steps", lambda steps, s, r: steps if "stop" in r else end_token_in_whole_replies(steps, s, r))
fault("V6.repeat", "logits", lambda s, honest, ids, r: honest([len(s.requests), *ids], r))
reporting("V6.neighbours", neighbours_temperature)
on_request("V6.asking", "chat", lambda r: r if r.get("logprobs") else r | {"temperature": 2})
fault("V7.temperature", "reported", lambda s, honest, row, r, g: honest(row, without(r, "logprobs_mode"), g))
on_result("T1.bytes", "chat_token", lambda t, *_: t | {"bytes": t["bytes"] and list(bytes(t["bytes"]).lstrip(b" "))})
on_result("T1.fragments", "chat_token", lambda t, i, _: t | {"token": "", "bytes": []} if is_fragment(i) else t)
on_result("T1.one-per-token", "chat_steps", lambda steps, *_: [step for step in steps if not 128 <= step.token < 192])
on_result("T1.special", "chat_token", lambda token, i, _: token | {"bytes": list(toy.PIECES[i])})
on_result("T2.chat", "chat_token", lambda token, i, _: token | {"token": toy.PIECES[i].decode(errors="replace")})
on_result("T2.completions", "legacy_name", lambda _, token: toy.PIECES[token].decode("latin-1"))
on_request("T3.ids", "chat", lambda r: without(r, "return_token_ids"))
fault("T4.start-token", "encode", lambda s, honest, p: [toy.START, *toy.encode(p)] if isinstance(p, str) else p)
on_result("C1.shape", "chat_token", lambda token, *_: without(token, "bytes"))
on_request("C1.zero", "chat", lambda r: r | {"top_logprobs": r.get("top_logprobs") or 1} if r.get("logprobs") else r)
on_result("C1.twenty", "step", lambda step, *_: replace(step, top=step.top[:5]))
on_result("C2.join", "chat_steps", lambda steps, *_: steps[1:])
on_result("C2.end-token", "chat_steps", lambda steps, sequence, r: steps if "stop" in r else sequence.steps)
on_result("C2.stop", "chat_steps", lambda steps, sequence, r: sequence.steps if "stop" in r else steps)
on_result("C3.count", "chat_steps", lambda steps, _, r: steps[2:] if "tools" in r else steps)
on_result("C2.cut", "chat_steps", lambda steps, s, _: steps[: len(steps) - s.text.endswith("\ufffd")])
on_result("C3.spelling", "message", lambda m, text, _: {"reasoning": text.upper()} if "reasoning" in m else m)
on_result(
    "C3.same-message", "message", lambda m, t, r: {"content": t} if "reasoning" in m and "logprobs" not in r else m
)
dropped_from_streams("V5.reasoning", lambda step, r: "messages" in r and "reasoning_effort" not in r)
dropped_from_streams("V5.call", lambda step, r: "tools" in r)
on_request("C6.continue", "render", lambda r: without(r, "continue_final_message"))
on_request("C6.role", "render", as_the_users)
on_result("C6.tokenize", "tokenize", lambda reply, r: {"tokens": reply["tokens"][: -1 if "tools" in r else None]})
fault("C6.like-prompt", "render", reusing_a_like_prompt)
on_request("F5.min-tokens", "chat", lambda r: without(r, "min_tokens"))
on_request("F5.stop-ids", "chat", lambda r: without(r, "stop_token_ids"))
on_result("C4.choices", "chat", swapped_entries)
on_result(
    "C4.stream",
    "reply",
    lambda out, r, *_: sorted(out, key=lambda e: -e["choices"][0]["index"]) if r.get("stream") else out,
)
on_result("C5.prompt-logprobs", "prompt_map", lambda by_id, _: dict(reversed(by_id.items())))
on_result("L1.shape", "arrays", lambda arrays, _: without(arrays, "text_offset"))
on_request("L1.zero", "complete", lambda r: r if r.get("logprobs") else without(r, "logprobs"))
fault("L1.picked", "legacy_map", lambda s, _, step: {s.legacy_name(token): value for token, value in step.top})
on_result("L2.stop", "legacy_steps", lambda out, s, r, _: (out[0][:-1], out[1]) if "stop" in r else out)
on_result(
    "L2.end-token",
    "arrays",
    lambda arrays, placed: arrays if placed[-1:] and placed[-1][0].token != toy.END else dict.fromkeys(arrays, ()),
)
on_request("L3.echo", "complete", lambda r: without(r, "echo"))
on_result("L3.first-null", "score", lambda steps, *_: [Step(steps[0].token, 0.0), *steps[1:]])
on_request("L3.max-tokens-zero", "complete", lambda r: r | {"max_tokens": r["max_tokens"] or 1})
on_result("L4.ids", "encode", lambda ids, prompt: ids if isinstance(prompt, str) else [toy.START, *ids])
on_result(
    "L4.no-template",
    "encode",
    lambda ids, p: toy.render([{"role": "user", "content": p}]) if isinstance(p, str) else ids,
)
on_request("L4.batch", "complete", lambda r: r | {"prompt": r["prompt"][::-1]} if isinstance(r["prompt"], list) else r)
on_result("L4.echo-batch", "score", lambda steps, _, r, __: shifted(steps) if isinstance(r["prompt"], list) else steps)
on_result(
    "L5.generated", "arrays", lambda a, _: a | {"text_offset": [o - a["text_offset"][0] for o in a["text_offset"]]}
)
on_result("L5.echo", "offset", lambda _, ids, position: len(toy.text_bytes(ids[:position])))
on_request("B1.force", "chat", lambda r: without(r, "logit_bias"))
on_result("B1.ban", "biased", lambda row, original, _: np.maximum(row, original))
on_request(
    "B2.text-key",
    "chat",
    lambda r: r | {"logit_bias": {k: v for k, v in r.get("logit_bias", {}).items() if k.isdigit()}},
)
on_result("B3.tokenize", "tokenize", lambda reply, _: {"tokens": reply["tokens"][1:]})
on_result("S3.sum", "choices", with_options(lambda option: {"logprob": option["logprob"] - 3}))
on_result("S5.softmax", "choices", with_options(lambda option: {"probability": np.exp(option["logprob"])}))
for _case, _is_swayed in {
    "D1.shapes": lambda request: "input" in request,
    "D2.alone": lambda request: len(request["questions"]) > 1,
    "D3.order": lambda request: True,
}.items():
    on_result(_case, "shares", partial(all_for_the_first, _is_swayed))
on_result("D4.formulas", "answer", lambda answer, *_: answer | {"confidence": max(answer["probabilities"].values())})
on_request("F1.top-logprobs-alone", "chat", lambda r: r if r.get("logprobs") else without(r, "top_logprobs"))
on_result("F4.shape", "respond", lambda answer, *_: answer if answer[0] == 200 else (answer[0], answer[1]["error"]))
on_result("F4.stream", "respond", error_as_event)
fault("F5.top-p", "truncated", lambda s, honest, row, r: row)
on_request("F5.zero-penalties", "chat", lambda r: r | {"presence_penalty": 20} if "presence_penalty" in r else r)
on_result("V8.in-step", "texts", lambda texts, *_: [""] * (len(texts) - 1) + ["".join(texts)])
on_request("R1.instructions", "as_chat", lambda r: without(r, "instructions"))
on_result("R2.entries", "response_entry", lambda entry, _: entry | {"logprob": entry["logprob"] - 3})
on_result("R2.temperature", "as_chat", lambda r, _: r | {"logprobs_mode": "temperature"} if r["temperature"] else r)
on_result("R2.bytes", "response_entry", lambda entry, _: entry | {"bytes": None})
on_result("R3.order", "events", lambda events, *_: [events[0], *events[3:]])
on_result("R3.deltas", "events", lambda events, *_: [event | {"logprobs": []} for event in events])
on_request("R4.unknown", "responses", lambda r: without(r, "previous_response_id"))
