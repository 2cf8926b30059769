"""Holds a reply against the contract, with every value compared to the oracle's."""

import math
from collections import defaultdict

from tests.support.wire import reply_of

_GRAMMARS = ("response_format", "tools")


def violations(oracle, request, text, tolerance=1e-3, *, cuts_before_tempering=False):
    """What is wrong with a reply's body, by clause."""
    return Judge(oracle, request, tolerance, cuts_before_tempering).judge(reply_of(request, text))


def _decode(data):
    return data.decode(errors="replace")


class Judge:
    def __init__(self, oracle, request, tolerance, cuts_before_tempering=False):
        self.oracle, self.request, self.tolerance = oracle, request, tolerance
        # Such a server keeps the tokens that truncation would keep at temperature 1.
        self.drawing = request | ({"temperature": 1} if cuts_before_tempering and request.get("temperature") else {})
        self.found = defaultdict(list)
        stop = request.get("stop", [])
        self.stops = [stop] if isinstance(stop, str) else stop
        self.chosen = request.get("logprob_token_ids")
        self.limit = request.get("max_completion_tokens", request.get("max_tokens", None if self.is_chat else 16))

    @property
    def is_chat(self):
        return "messages" in self.request

    def expect(self, holds, clause, detail):
        if not holds:
            self.found[clause].append(detail)
        return holds

    def judge(self, reply):
        prompts, n = self.prompts(), self.request.get("n", 1)
        indexes = [choice["index"] for choice in reply["choices"]]
        if not self.expect(indexes == list(range(len(prompts) * n)), "C4", f"choices {indexes}"):
            return dict(self.found)
        generated = 0
        for choice in reply["choices"]:
            prompt = prompts[choice["index"] // n]
            ids = self.chat_choice(prompt, choice) if self.is_chat else self.legacy_choice(prompt, choice)
            holder = reply if self.is_chat else choice
            if self.request.get("return_token_ids"):
                self.expect(holder.get("prompt_token_ids") == prompt, "T3", "prompt ids")
                self.expect(choice.get("token_ids") == ids, "T3", f"{choice.get('token_ids')} are not {ids}")
            if self.request.get("prompt_logprobs") is not None:
                self.prompt_logprobs(prompt, holder.get("prompt_logprobs"))
            generated += len(ids or ())
        if usage := reply.get("usage"):
            self.expect(usage["prompt_tokens"] == sum(map(len, prompts)), "usage", usage)
            self.expect(usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"], "usage", usage)
            if not self.is_chat or self.request.get("return_token_ids"):
                self.expect(usage["completion_tokens"] == generated, "L2", f"{generated} entries for {usage}")
        return dict(self.found)

    def prompts(self):
        if self.is_chat:
            return [self.oracle.encode_chat(self.request)]
        given = self.request["prompt"]
        given = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
        return [self.oracle.encode(prompt) if isinstance(prompt, str) else prompt for prompt in given]

    def chat_choice(self, prompt, choice):
        entries = (choice.get("logprobs") or {}).get("content")
        if not self.expect(entries is not None or not choice["message"].get("content"), "C1", "no logprobs"):
            return None
        entries = entries or []
        ids = [self.chat_token(entry) for entry in entries]
        message, count = choice["message"], self.request.get("top_logprobs", 0)
        if None in ids:
            return None
        if message.get("tool_calls"):
            for call in message["tool_calls"]:
                inside = "".join(call["function"]["arguments"].split()) in "".join(self.text(ids).split())
                self.expect(inside, "C3", f"{call} is not in {self.text(ids)!r}")
        else:
            self.ending(ids, message.get("content") or "", choice["finish_reason"])
        if not self.request.get("return_token_ids"):
            self.expect(self.oracle.tokenizer.eos_token_id not in ids[-1:], "C2", "the end token has an entry")
        for position, (entry, row) in enumerate(zip(entries, self.rows(prompt, ids), strict=True)):
            top = [(self.chat_token(other), other["logprob"]) for other in entry["top_logprobs"]]
            values = [value for _, value in top]
            self.expect(values == sorted(values, reverse=True), "V2", f"unsorted at {position}")
            self.expect(self.chosen or len(top) <= count, "V2", f"{len(top)} alternatives at {position}")
            self.values(ids[position], entry["logprob"], top, row, count)
        return ids

    def chat_token(self, entry):
        data = entry.get("bytes")
        token = self.oracle.by_bytes.get(entry["token"].encode() if data is None else bytes(data))
        right = token is not None and (data is None) == (token in self.oracle.special)
        self.expect(right and entry["token"] == self.oracle.spell(token), "T1", f"{entry['token']!r} {data}")
        return token

    def legacy_choice(self, prompt, choice):
        arrays = choice.get("logprobs") or {}
        columns = [arrays.get(name) for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset")]
        if not self.expect(None not in columns and len(set(map(len, columns))) == 1, "L1", "four parallel arrays"):
            return None
        names, values, maps, offsets = columns
        listed = [self.oracle.by_legacy_name.get(name) for name in names]
        if not self.expect(None not in listed, "T2", names):
            return None
        prompt_bytes = b"".join(self.oracle.pieces[token] for token in prompt)
        echoed, text = len(prompt) if self.request.get("echo") else 0, choice["text"]
        if echoed:
            whole = listed[:echoed] == prompt and values[0] is None and maps[0] is None
            if not self.expect(whole and text.startswith(_decode(prompt_bytes)), "L3", f"echo {names} {text!r}"):
                return None
            text = text.removeprefix(_decode(prompt_bytes))
        ids = listed[echoed:]
        self.ending(ids, text, choice["finish_reason"])
        self.expect(offsets == self.offsets(prompt, ids)[len(prompt) - echoed :], "L5", offsets)
        rows = [*(self.oracle.logprobs(prompt)[:-1] if echoed else ()), *self.rows(prompt, ids)]
        first, count = min(echoed, 1), self.request["logprobs"]
        for token, value, by_name, row in zip(listed[first:], values[first:], maps[first:], rows, strict=True):
            top = {self.oracle.by_legacy_name.get(name): other for name, other in by_name.items()}
            self.expect(None not in top, "T2", by_name)
            self.expect(token in top and (self.chosen or len(top) <= count + 1), "L1", by_name)
            self.values(token, value, sorted(top.items(), key=lambda pair: -pair[1]), row, count)
        return ids

    def offsets(self, prompt, ids):
        pieces = [self.oracle.pieces[token] for token in prompt]
        pieces += [b"" if token in self.oracle.special else self.oracle.pieces[token] for token in ids]
        before = [b"".join(pieces[:position]) for position in range(len(pieces))]
        return [len(_decode(b + p[:1])) - len(p[:1]) for b, p in zip(before, pieces, strict=True)]

    def text(self, ids):
        return _decode(b"".join(self.oracle.pieces[token] for token in ids if token not in self.oracle.special))

    def ending(self, ids, text, finish):
        clause = "C2" if self.is_chat else "L2"
        full, every_token = self.text(ids), not self.is_chat or self.request.get("return_token_ids")
        self.expect(not any(stop in text for stop in self.stops), "F5", f"a stop string is in {text!r}")
        self.expect(self.limit is None or len(ids) <= self.limit, "L3", f"{len(ids)} tokens")
        if full != text:
            tail = full.removeprefix(text)
            cut = full.startswith(text) and any(stop.startswith(tail) or tail.startswith(stop) for stop in self.stops)
            self.expect(cut and finish == "stop", clause, f"the entries spell {full!r}, the text is {text!r}")
            self.expect(every_token or len(self.text(ids[:-1])) < len(text), "C2", "an entry inside the stop string")
        elif finish == "length":
            self.expect(self.limit in (None, len(ids)), clause, f"{len(ids)} entries at the limit of {self.limit}")
        elif self.expect(finish == "stop", "F1", f"finish_reason {finish}") and every_token:
            self.expect(ids and ids[-1] in self.oracle.special, clause, "the end token has no entry")

    def rows(self, prompt, ids):
        """The true values for each generated token, in the request's mode. Also checks that it could be picked."""
        mode, temperature = self.request.get("logprobs_mode", "raw"), self.request.get("temperature")
        rows = []
        for position, logits in enumerate(self.oracle.logits(prompt + ids)[len(prompt) - 1 : -1]):
            if not any(name in self.request for name in _GRAMMARS):
                allowed = self.oracle.sampling_logits(logits, self.drawing, ids[:position], 10 * self.tolerance)
                floor = allowed.max() - (2 * self.tolerance if temperature == 0 else 40)
                self.expect(allowed[ids[position]] >= floor, "B1" if "logit_bias" in self.request else "F5", position)
            if mode == "sampling":
                logits = self.oracle.sampling_logits(logits, self.request, ids[:position])
            elif mode == "temperature":
                logits = logits / (temperature or 1)
            rows.append(logits.log_softmax(-1))
        return rows

    def values(self, token, value, top, row, count):
        for number in (value, *(other for _, other in top)):
            if not self.expect(number is not None and -9000 < number <= 0, "V4", number):
                return
        self.expect(self.close(value, row[token]), "V1", f"{value} is not {row[token]:.5f}")
        self.expect(dict(top).get(token, value) == value, "V3", f"{value} is also listed as {dict(top).get(token)}")
        best = [true for true in row.topk(count).values.tolist() if true > -math.inf]
        known = [(other, given) for other, given in top if other is not None]
        self.expect(len(dict(known)) == len(known), "V2", f"an id twice in {top}")
        self.expect(all(self.close(given, row[other]) for other, given in known), "V2", f"wrong values in {top}")
        if self.chosen:
            self.expect(dict(top).keys() == {token, *self.chosen}, "V9", top)
            return
        right = len(top) >= len(best) and all(
            self.close(given, true) for (_, given), true in zip(top, best, strict=False)
        )
        self.expect(right, "V2", f"{top} are not the best: {best}")

    def prompt_logprobs(self, prompt, maps):
        if not self.expect(maps and len(maps) == len(prompt) and maps[0] is None, "C5", maps):
            return
        for token, by_id, row in zip(prompt[1:], maps[1:], self.oracle.logprobs(prompt), strict=False):
            if not self.expect(next(iter(by_id)) == str(token), "C5", by_id):
                return
            top = sorted(((int(other), entry["logprob"]) for other, entry in by_id.items()), key=lambda pair: -pair[1])
            self.values(token, by_id[str(token)]["logprob"], top, row, self.request["prompt_logprobs"])
            for other, entry in by_id.items():
                margins = (2 * self.tolerance, -2 * self.tolerance)
                lowest, highest = (int((row > row[int(other)] + margin).sum()) for margin in margins)
                self.expect(entry["rank"] is None or lowest < entry["rank"] <= highest, "C5", entry)

    def close(self, given, true):
        return abs(given - float(true)) <= self.tolerance
