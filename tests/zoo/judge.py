"""Holds a reply of a zoo model against the contract: its values, its picks, where it ends, and its message."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace

from tests.support.judge import Judge
from tests.zoo.reading import THINKER, Asked, has_its_words, said_in, spells


@dataclass(frozen=True)
class Habits:
    """What the contract leaves to a server."""

    end_tokens: frozenset
    bans_ignored_ends: bool = False  # `ignore_eos` bans the end tokens, in place of going on after them
    cuts_before_tempering: bool = False
    parses_thoughts: bool = True
    may_miss_calls: bool = False  # its parser may leave a call in the content, and the end token with it
    shows_stop_tokens: bool = False  # its parser reads ids
    format: object = THINKER  # for the reference reading
    steers: bool = False  # its launch moves picks, by a default or a processor of its own
    chat_stops: tuple = ()  # for a chat that names none
    legacy_stops: tuple = ()


def decode(data):
    return data.decode(errors="replace")


def squeezed(text):
    return "".join(text.split())


def flags_of(reply):
    return (reply.get("logparity") or {}).get("inexact", [])


class ZooJudge(Judge):
    def __init__(self, oracle, request, tolerance, habits, chat_prompt=None):
        super().__init__(oracle, request, tolerance)
        self.habits, self.chat_prompt = habits, chat_prompt
        self.stops = self.stops or (habits.chat_stops if self.is_chat else habits.legacy_stops)
        own_ends = () if request.get("ignore_eos") else habits.end_tokens
        self.ends = {*own_ends, *request.get("stop_token_ids", ())}
        self.has_grammar = "response_format" in request or request.get("tool_choice", "auto") not in ("auto", "none")

    def judge(self, reply):
        self.is_flagged = "C7" in flags_of(reply)
        self.expect(set(flags_of(reply)) <= {"C7"}, "F2", f"flagged for {flags_of(reply)}")
        self.verdicts, self.unlisted, self.readings, self.ids = [], [], [], []
        super().judge(reply)
        if self.is_flagged and len(self.verdicts) == len(reply["choices"]):
            self.expect(not all(self.verdicts), "C7", "a needless flag: the message is what the entries spell")
        if (usage := reply.get("usage")) and len(self.unlisted) == len(reply["choices"]):
            listed = sum(map(len, self.ids))
            self.expect(listed + sum(self.unlisted) == usage["completion_tokens"], "C3", f"{listed} entries, {usage}")
        return dict(self.found)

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
        self.ids.append(ids)
        self.message(choice, text, prompt, ids)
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
        if self.habits.steers or self.has_grammar or ("tools" in request and self.is_in_a_call(generated)):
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

    def is_in_a_call(self, generated):
        """From there on a server may hold the model to a grammar."""
        return re.search(self.habits.format.calls_begin, decode(self.bytes_of(generated)))

    def bytes_of(self, ids):
        return b"".join(self.oracle.pieces[token] for token in ids)

    def is_shown(self, end):
        return self.is_chat and self.habits.shows_stop_tokens and end not in self.oracle.special

    def is_a_grammars_end(self, ids, finish):
        """F5 lets a grammar end the reply under `ignore_eos`."""
        is_bound = self.has_grammar or ("tools" in self.request and self.is_in_a_call(ids))
        is_cut = finish == "length" or (finish == "tool_calls" and len(ids) == self.limit)
        return bool(is_bound) and ids[-1] in self.habits.end_tokens and not is_cut

    def ending(self, prompt, ids, finish):
        """Checks that the reply ends where it must, and returns its text."""
        every_token = not self.is_chat or self.request.get("return_token_ids")
        self.expect(self.limit is None or len(ids) <= self.limit, "L3", f"{len(ids)} tokens")
        data = b""
        for count, token in enumerate(ids, 1):
            if token in self.ends or (count == len(ids) and self.is_a_grammars_end(ids, finish)):
                is_listed = every_token or self.is_shown(token)
                self.expect(count == len(ids) and is_listed, "C2", f"an end token at {count} of {len(ids)}")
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

    def message(self, choice, text, prompt, ids):
        """Notes a verdict on C7: true if it surely holds, so that a flag would be needless."""
        message = choice["message"]
        thought, content, calls = said_in(message)
        detail = f"the entries spell {decode(self.bytes_of(ids))!r}, the message is {message}"
        if not self.habits.parses_thoughts and not calls:
            texts = [text, *map(text.removesuffix, map(decode, self.begun_stops()))]
            fits = not thought and any(content in (own, own.removeprefix(" ")) for own in texts)
            self.verdicts.append(fits)
            self.expect(fits or self.is_flagged, "C2", detail)
            return
        added = {self.oracle.spell(token): token for token in ids if token in self.oracle.added}
        special = [name for name, token in added.items() if token in self.oracle.special]
        pairs = self.readings_of(prompt, ids, choice["finish_reason"])
        has_stray_end = False
        if self.habits.may_miss_calls and not calls:
            pairs += [[reading.unparsed(with_thought=not thought) for reading in pair] for pair in pairs]
            for end in map(self.oracle.spell, self.habits.end_tokens):
                message = message | {"content": (message.get("content") or "").removesuffix(end)}
                has_stray_end |= content.endswith(end) and not pairs[0][0].has("call", "cut", "content")
        fitting = [[reading for reading in pair if spells(reading, message, special, added)] for pair in pairs]
        if self.adds_space(thought + content, prompt, ids):  # as between two messages of one channel
            fitting = []
        is_regular = pairs[0][0].is_regular and not self.habits.end_tokens.intersection(ids[:-1])
        # A stop token has no entry, so it cannot be told whether one has cut a call, or the model has given it up.
        is_sure = is_regular and not ("stop_token_ids" in self.request and pairs[0][0].has("cut"))
        is_sure &= not has_stray_end  # such as a call's end token, straight after a thought
        self.verdicts.append(is_sure and any(len(some) == 2 for some in fitting))
        self.readings.append(next((some[0] for some in fitting if some and is_regular), None))
        is_tolerable = not is_regular and any(has_its_words(pair[0], message, added) for pair in pairs)
        self.expect(any(fitting) or is_tolerable or self.is_flagged, "C7", detail)
        if thought or calls:
            self.count_unlisted(ids, choice["finish_reason"])

    def adds_space(self, said, prompt, ids):
        opening = decode(self.bytes_of(prompt))
        spelled = opening[len(opening.rstrip()) :] + decode(self.bytes_of(ids))
        return any(said.count(space) > spelled.count(space) for space in " \n")

    def count_unlisted(self, ids, finish):
        """C3 leaves only the end token without an entry."""
        has_its_end = ids and (ids[-1] in self.ends or self.is_a_grammars_end(ids, finish))
        is_ended = has_its_end or len(ids) == self.limit or finish == "length"
        self.unlisted.append(0 if is_ended or self.ends_with_stop(ids) else 1)

    def ends_with_stop(self, ids):
        last = len(self.bytes_of(ids[:-1]))
        is_met = any(place > last for place in self.stop_in(self.bytes_of(ids)))
        return is_met and len(ids) > self.request.get("min_tokens", 0)

    def begun_stops(self):
        """A token that a stop string cuts has its entry, and the rest of that string may have none."""
        return [stop.encode()[:end] for stop in self.stops for end in range(1, len(stop.encode()))]

    def stop_in(self, data):
        """Where the last of the stop strings begins and ends. `min_tokens` may have overruled earlier ones."""
        found = [(data.rfind(stop), len(stop)) for stop in map(str.encode, self.stops) if stop in data]
        return [place for start, size in found for place in (start, start + size)]

    def readings_of(self, prompt, ids, finish):
        """Two readings for each place at which the text may end: a call without its closing is cut, or is whole."""
        has_end = bool(ids) and ids[-1] in self.ends
        data = self.bytes_of(ids[:-1] if has_end else ids)
        with_end = [self.bytes_of(ids)] if has_end and self.is_shown(ids[-1]) else []
        places = [] if has_end else self.stop_in(data)
        is_stopped = not has_end and self.ends_with_stop(ids)
        is_cut = is_stopped or finish == "length" or (len(ids) == self.limit and not has_end)
        texts = [data[:place] for place in places if is_stopped] + [data, *with_end]
        texts += [data.removesuffix(begun) for begun in self.begun_stops() if data.endswith(begun)]
        choice = self.request.get("tool_choice", "auto") if "tools" in self.request else "none"
        asked = Asked(
            prompt=decode(self.bytes_of(prompt)),
            may_call=choice != "none",
            must_call=choice not in ("auto", "none"),
            named=choice["function"]["name"] if isinstance(choice, dict) else None,
            wants_json="response_format" in self.request,
            is_cut=is_cut or "stop_token_ids" in self.request,
        )
        form = self.habits.format if self.habits.parses_thoughts else replace(THINKER, opens="(?!)", closes="(?!)")
        return [
            [form.read(text.decode(errors="surrogateescape"), replace(asked, closes_call=c)) for c in (False, True)]
            for text in texts
        ]
