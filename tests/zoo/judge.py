"""Holds a reply of a zoo model against the contract: its values, its picks, where it ends, and its message."""

import json
import math
import re
from collections import Counter
from dataclasses import dataclass

from tests.support.judge import Judge

_MARKS = re.compile("</?think>")
_THOUGHT = re.compile(r"<think>((?:(?!</?think>).)*)(?:</think>((?:(?!</?think>).)*))?", re.DOTALL)
_FENCE = re.compile("`{1,3}(json|jso|js|j)?")  # `max_tokens` may cut it
_CALL = re.compile(r"<tool_call>\n(\{.*?\})\n</tool_call>", re.DOTALL)


@dataclass(frozen=True)
class Habits:
    """What the contract leaves to a server."""

    end_tokens: frozenset
    bans_ignored_ends: bool = False  # `ignore_eos` bans the end tokens, in place of going on after them
    cuts_before_tempering: bool = False
    parses_thoughts: bool = True
    steers: bool = False  # its launch moves picks, by a default or a processor of its own
    chat_stops: tuple = ()  # for a chat that names none
    legacy_stops: tuple = ()


def decode(data):
    return data.decode(errors="replace")


def squeezed(text):
    return "".join(text.split())


class ZooJudge(Judge):
    def __init__(self, oracle, request, tolerance, habits, chat_prompt=None):
        super().__init__(oracle, request, tolerance)
        self.habits, self.chat_prompt = habits, chat_prompt
        self.stops = self.stops or (habits.chat_stops if self.is_chat else habits.legacy_stops)
        own_ends = () if request.get("ignore_eos") else habits.end_tokens
        self.ends = {*own_ends, *request.get("stop_token_ids", ())}
        self.has_grammar = "response_format" in request or request.get("tool_choice", "auto") not in ("auto", "none")

    def prompts(self):
        return [self.chat_prompt] if self.chat_prompt else super().prompts()

    def chat_choice(self, prompt, choice):
        entries = (choice.get("logprobs") or {}).get("content") or []
        listed = []
        for entry in entries:
            for item in (entry, *entry["top_logprobs"]):
                token = min(self.oracle.spelled.get(item["token"], ()), default=None)
                own = None if token is None or token in self.oracle.special else list(self.oracle.pieces[token])
                if not self.expect(token is not None and item["bytes"] == own, "T1", item):
                    return None
            top = [(other["token"], other["logprob"]) for other in entry["top_logprobs"]]
            self.expect(top == sorted(top, key=lambda pair: -pair[1]), "V2", f"unsorted: {top}")
            self.expect(len(top) <= self.request.get("top_logprobs", 0), "V2", f"too many: {top}")
            listed.append((entry["token"], entry["logprob"], top))
        ids = choice.get("token_ids") or self.identify(prompt, listed)
        self.entries(listed, ids, self.rows(prompt, ids), self.request.get("top_logprobs", 0))
        text = self.ending(prompt, ids, choice["finish_reason"])
        self.message(choice["message"], text, decode(b"".join(self.oracle.pieces[token] for token in prompt)))
        return ids

    def legacy_choice(self, prompt, choice):
        arrays = choice["logprobs"]
        columns = zip(arrays["tokens"], arrays["token_logprobs"], arrays["top_logprobs"], strict=True)
        listed = [(name, value, sorted((top or {}).items(), key=lambda pair: -pair[1])) for name, value, top in columns]
        if not self.expect(all(name in self.oracle.spelled for name, _, _ in listed), "T2", arrays["tokens"]):
            return None
        echoed = len(prompt) if self.request.get("echo") else 0
        ids = choice.get("token_ids") or self.identify(prompt, listed[echoed:])
        if echoed:
            self.expect(listed[0][1] is None and prompt[0] in self.oracle.spelled[listed[0][0]], "L3", listed[0])
            self.entries(listed[1:echoed], prompt[1:], self.oracle.logprobs(prompt)[:-1], self.request["logprobs"])
        self.entries(listed[echoed:], ids, self.rows(prompt, ids), self.request["logprobs"])
        text = self.ending(prompt, ids, choice["finish_reason"])
        whole = (self.request["prompt"] if echoed else "") + text
        self.expect(choice["text"] == whole, "L2", f"the entries spell {whole!r}, the text is {choice['text']!r}")
        if ids:
            self.expect(arrays["text_offset"][echoed] == len(self.request["prompt"]), "L5", arrays["text_offset"])
        return ids

    def identify(self, prompt, listed):
        """A byte fallback is told from its twin by its value, and by the values that follow it."""
        ids = []
        for at, (name, _, _) in enumerate(listed):
            candidates = sorted(self.oracle.spelled[name])
            if len(candidates) > 1:
                candidates.sort(key=lambda token, at=at: self.misfit([*prompt, *ids, token], listed[at : at + 2]))
            ids.append(candidates[0])
        return ids

    def misfit(self, tokens, listed):
        scale = self.request.get("temperature") or 1 if self.request.get("logprobs_mode", "raw") != "raw" else 1
        own, following = (self.oracle.logits(tokens)[-2:] / scale).log_softmax(-1)
        gaps = [abs(float(own[tokens[-1]]) - listed[0][1])]
        for name, value, top in listed[1:]:
            for other, given in ((name, value), *top):
                gaps.append(min(abs(float(following[token]) - given) for token in self.oracle.spelled[other]))
        return sum(gaps)

    def entries(self, listed, ids, rows, count):
        for (name, value, top), token, row in zip(listed, ids, rows, strict=True):
            if not self.expect(all(-9000 < given <= 0 for given in (value, *dict(top).values())), "V4", (value, top)):
                continue
            self.expect(token in self.oracle.spelled[name], "T3", f"{token} is not {name!r}")
            self.expect(self.close(value, row[token]), "V1", f"{name!r} is {row[token]:.4f}, not {value}")
            for other, given in top:
                fits = any(self.close(given, row[twin]) for twin in self.oracle.spelled.get(other, ()))
                self.expect(fits, "V2", f"{other!r} is not {given}")
            values, best = row.topk(count)
            for true, other in zip(values.tolist(), best.tolist(), strict=True):
                names = (self.oracle.spell(other), self.oracle.spell(other, "bytes:"))
                is_listed = any(listed_name in names for listed_name, _ in top)
                ties = len(top) >= count and true <= values[-1] + 2 * self.tolerance
                merged = not self.is_chat and true <= values[-1] + 2 * self.tolerance  # twins share a key
                self.expect(is_listed or ties or merged or true == -math.inf, "V2", f"{names[0]!r} is not in {top}")

    def rows(self, prompt, ids):
        mode, temperature = self.request.get("logprobs_mode", "raw"), self.request.get("temperature")
        rows = []
        for position, logits in enumerate(self.oracle.logits(prompt + ids)[len(prompt) - 1 : -1]):
            self.pick(logits, ids[:position], {ids[position]})
            rows.append((logits / (temperature or 1) if mode == "temperature" else logits).log_softmax(-1))
        return rows

    def pick(self, logits, generated, tokens):
        """One of the tokens must be one that the sampling fields allow."""
        request, logits = self.request, logits.clone()
        if self.habits.steers or self.has_grammar or ("tools" in request and "<tool_call>" in self.text(generated)):
            return
        for token, value in request.get("logit_bias", {}).items():
            logits[int(token)] += value
        for token, count in Counter(generated).items():
            logits[token] -= request.get("presence_penalty", 0) + request.get("frequency_penalty", 0) * count
        best_first = logits.clone()
        if len(generated) < request.get("min_tokens", 0):
            logits[list(self.ends)] = -math.inf
        if request.get("ignore_eos") and (
            self.habits.bans_ignored_ends or len(generated) < request.get("min_tokens", 0)
        ):
            logits[list(self.habits.end_tokens - tokens)] = -math.inf
        best = max(logits[token] for token in tokens) + 4 * self.tolerance
        better = logits > best
        temperature = request.get("temperature")
        if temperature == 0:
            self.expect(not better.any(), "F5", f"{tokens} at {len(generated)}, for {int(best_first.argmax())}")
        elif temperature is not None:
            scale = max(temperature, 1) if self.habits.cuts_before_tempering else temperature
            mass = float((logits / scale).double().softmax(-1)[better].sum())
            self.expect(mass <= request.get("top_p", 1) + 0.01, "F5", f"outside top_p at {len(generated)}")
            self.expect(better.sum() < request.get("top_k", math.inf), "F5", f"outside top_k at {len(generated)}")
            ratio = math.exp(min(0, best - logits.max()) / scale)
            self.expect(ratio >= request.get("min_p", 0), "F5", f"below min_p at {len(generated)}")

    def ending(self, prompt, ids, finish):
        """Checks that the reply ends where it must, and returns its text."""
        every_token = not self.is_chat or self.request.get("return_token_ids")
        self.expect(self.limit is None or len(ids) <= self.limit, "L3", f"{len(ids)} tokens")
        data = b""
        for count, token in enumerate(ids, 1):
            if token in self.ends:
                self.expect(count == len(ids) and every_token, "C2", f"an end token at {count} of {len(ids)}")
                return decode(data)
            before, data = len(data), data + (b"" if token in self.oracle.special else self.oracle.pieces[token])
            starts = [data.find(stop.encode(), max(0, before - len(stop.encode()) + 1)) for stop in self.stops]
            if count > self.request.get("min_tokens", 0) and max(starts, default=-1) >= 0:
                self.expect(
                    count == len(ids) and finish != "length", "F5", f"a stop at {count} of {len(ids)}, {finish}"
                )
                return decode(data[: min(start for start in starts if start >= 0)])
        if finish == "length" or (finish == "tool_calls" and len(ids) == self.limit):
            self.expect(self.limit in (None, len(ids)), "C2", f"{len(ids)} entries at the limit of {self.limit}")
        elif self.expect(not every_token, "L2", "the end has no entry") and not self.stops:
            self.pick(self.oracle.logits(prompt + ids)[-1], ids, self.ends)
        return decode(data)

    def message(self, message, text, prompt):
        thought = message.get("reasoning_content") or message.get("reasoning") or ""
        content, calls = message.get("content") or "", message.get("tool_calls") or []
        detail = f"the entries spell {text!r}, the message is {message}"
        # A token that a stop string cuts has its entry, and the rest of that string has none.
        begun = [decode(stop.encode()[:end]) for stop in self.stops for end in range(1, len(stop.encode()))]
        texts = [text, *map(text.removesuffix, begun)]
        if "tools" in self.request:  # a parser may take out a closing mark that closes nothing
            texts += [own.replace("</tool_call>", "") for own in texts]
        if "response_format" in self.request:
            texts += [_FENCE.sub("", own, count=1).rstrip("`\n ") for own in texts]
        if calls:
            self.expect(squeezed(thought) in squeezed(text), "C3", detail)
            if written := _CALL.findall(text):
                self.expect(self.same_calls(calls, written), "C3", detail)
        elif not self.habits.parses_thoughts or not _MARKS.search(text + prompt):
            fits = any((thought + content).strip() == own.strip() for own in texts)
            exact = self.habits.parses_thoughts or any(content in (own, own.removeprefix(" ")) for own in texts)
            self.expect(fits and exact, "C2", detail)
        else:
            order = sorted if text.rfind("<think>") > 0 else list  # a parser may move a late thought to the front
            said = order(squeezed(_MARKS.sub("", thought + content)))
            self.expect(any(said == order(squeezed(_MARKS.sub("", own))) for own in texts), "C3", detail)
            if (parts := _THOUGHT.fullmatch(text)) and thought and not self.stops and "<tool_call>" not in parts[1]:
                self.expect(thought.strip() == parts[1].strip(), "C3", detail)

    def same_calls(self, calls, written):
        try:
            parsed = [json.loads(call) for call in written]
            given = [
                (call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls[: len(parsed)]
            ]
        except ValueError:
            return True  # sampling has garbled the call, and parsers differ on those
        return given == [(call.get("name"), call.get("arguments")) for call in parsed]
