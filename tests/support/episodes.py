"""Plays an agent with bad habits, and holds a trajectory's samples against the replies that the agent was given."""

import copy
import json
import random
from collections import Counter

RESULTS = ["sunny", "sunny", "rain, 12 °C", '{"sky": "clear"}']
MAX_TOKENS = 60


def samples_of(proxy, name, **options):
    reply = proxy.get(f"/trajectories/{name}/samples", **options)
    assert reply.status_code == 200, reply.text
    return reply.json()


def trained(sample):
    return [token for token, is_trained in zip(sample["token_ids"], sample["mask"], strict=True) if is_trained]


def largest_gap(oracle, samples, *, sums_pairwise=False):
    """From float32 transformers on the samples' own ids."""
    gaps = []
    for sample in samples:
        ids, places = sample["token_ids"], [at for at, is_trained in enumerate(sample["mask"]) if is_trained]
        assert len(ids) == len(sample["mask"]) == len(sample["logprobs"]) == len(sample["temperatures"])
        for row, at in zip(oracle.logits(ids)[[at - 1 for at in places]], places, strict=True):
            temperature = 1 if sample["mode"] == "raw" else sample["temperatures"][at]
            logits = row / temperature
            values = logits - logits.logsumexp(-1) if sums_pairwise else logits.log_softmax(-1)
            gaps.append(abs(values[ids[at]].item() - sample["logprobs"][at]))
    return max(gaps)


def read_reply(reply):
    """The message, the prompt's ids and the sampled ids of a chat reply, whole or streamed."""
    assert reply.status_code == 200, reply.text
    if not reply.text.startswith("data:"):
        whole = reply.json()
        return whole["choices"][0]["message"], whole["prompt_token_ids"], whole["choices"][0]["token_ids"]
    *events, done = [line[6:] for line in reply.text.split("\n") if line]
    assert done == "[DONE]", done
    events = list(map(json.loads, events))
    message, ids, calls = {"role": "assistant"}, [], {}
    for choice in (choice for event in events for choice in event["choices"]):
        ids += choice.get("token_ids") or ()
        for name in ("content", "reasoning", "reasoning_content"):
            if text := choice["delta"].get(name):
                message[name] = message.get(name, "") + text
        for part in choice["delta"].get("tool_calls") or ():
            call = calls.setdefault(part["index"], {"type": "function", "function": {"name": "", "arguments": ""}})
            call["id"] = call.get("id") or part.get("id")
            for name in call["function"]:
                call["function"][name] += part["function"].get(name) or ""
    return message | ({"tool_calls": list(calls.values())} if calls else {}), events[0]["prompt_token_ids"], ids


def respelled(message, rng):
    """As a client sends it back."""
    message = copy.deepcopy(message)
    if rng.random() < 0.6:
        message = {name: value for name, value in message.items() if not name.startswith("reasoning")}
    message["content"] = (message.get("content") or "").strip() or rng.choice([None, ""])
    for call in message.get("tool_calls") or ():
        arguments = dict(reversed(json.loads(call["function"]["arguments"]).items()))
        spelling = rng.choice([{"separators": (",", ":")}, {"indent": 1}, {"ensure_ascii": True}])
        call["function"]["arguments"] = json.dumps(arguments, **spelling)
        call["id"] = rng.choice([call["id"], f"call{rng.randrange(10**4, 10**5)}"])
    return message


class Episode:
    """`drawn` has each reply that was sampled, once, with the reasons for which it may open a segment."""

    def __init__(self, proxy, name, seed, fields, questions, text_of):
        self.name, self.drawn, self.seen = name, [], Counter()
        self._proxy, self._fields, self._questions, self._text_of = proxy, fields, questions, text_of
        self._rng = random.Random(seed)

    def play(self, turns=6):
        rng, states = self._rng, []
        messages, before, reasons = [self._question()], None, {"start"}
        for _ in range(turns):
            states.append((messages, before, reasons))
            message, sequence = self._ask(messages, before, reasons)
            self.seen["calls"] += bool(message.get("tool_calls"))
            move = rng.choices(["go on", "branch", "compact", "edit"], [7, 1, 1, 0.5])[0]
            self.seen[move] += 1
            if move == "branch":
                messages, before, reasons = rng.choice(states)
            elif move == "compact":
                summary = {"role": "user", "content": f"So far: {len(states)} turns. {rng.choice(self._questions)}"}
                messages, before, reasons = [summary], None, {"new_conversation"}
            elif move == "edit":
                edited = {"role": "assistant", "content": f"I was edited {len(states)}."}
                messages, before, reasons = [*messages, edited, self._question()], None, {"history_edited"}
            else:
                sent = respelled(message, rng)
                results = [self._result(call) for call in sent.get("tool_calls") or ()]
                messages, before = [*messages, sent, *(results or [self._question()])], sequence
                reasons = {None, "ambiguous"} | (set() if results else {"thoughts_dropped"})
        return self

    def _question(self):
        return {"role": "user", "content": self._rng.choice(self._questions)}

    def _result(self, call):
        return {"role": "tool", "tool_call_id": call["id"], "content": self._rng.choice(RESULTS)}

    def _ask(self, messages, before, reasons):
        rng, path = self._rng, f"/trajectories/{self.name}/v1/chat/completions"
        body = {"messages": messages, "max_tokens": MAX_TOKENS, "seed": rng.randrange(2**31), **self._fields}
        body |= {"stream": rng.random() < 0.5, "return_token_ids": True}
        body |= {"top_p": 0.7} if rng.random() < 0.8 else {}  # without it a tiny model hardly ever finishes a call
        message, prompt, ids = read_reply(self._proxy.post(path, json=body))
        if rng.random() < 0.25:
            self.seen["retry"] += 1
            again, *tokens = read_reply(self._proxy.post(path, json=body, headers={"x-stainless-retry-count": "1"}))
            assert (again.get("tool_calls") or [], tokens) == (message.get("tool_calls") or [], [prompt, ids])
        self.drawn.append((prompt, ids, before, reasons, messages[-1]))
        return message, prompt + ids

    def check(self, found):
        """Every sampled token is trained once, after the very ids that the model read."""
        assert found["complete"], found["problems"]
        spans = {
            turn["turn"]: (sample["token_ids"][: turn["start"]], sample["token_ids"][turn["start"] : turn["end"]])
            for sample in found["samples"]
            for turn in sample["turns"]
        }
        assert spans == {number: (prompt, ids) for number, (prompt, ids, *_) in enumerate(self.drawn)}
        assert sum(len(sample["turns"]) for sample in found["samples"]) == len(self.drawn)
        for sample in found["samples"]:
            assert trained(sample) == [token for turn in sample["turns"] for token in spans[turn["turn"]][1]]
        for turn, (prompt, _, before, reasons, last) in zip(found["turns"], self.drawn, strict=True):
            reason = turn["opens_segment"]
            assert reason in reasons, (
                self.name,
                turn["turn"],
                reason,
                self._text_of(before or []),
                self._text_of(prompt),
            )
            self.seen[reason or "continued"] += 1
            if reason is None:
                assert prompt[: len(before)] == before
                added = self._text_of(prompt[len(before) :])
                assert last["content"] in added or json.dumps(last["content"], ensure_ascii=False) in added
