"""One round of generation in TGI's Python server (models/flash_causal_lm.py, models/model.py)."""

import functools
import itertools
import math
import re
from dataclasses import dataclass, field

import numpy as np
import torch

from . import sampling
from .errors import Refused
from .network import Network


@dataclass
class Step:
    token: dict
    top_tokens: list
    prefill: list = field(default_factory=list)
    finish_reason: str | None = None  # this and the rest are set on the last step
    text: str | None = None
    seed: int | None = None


def wire_float(value):
    """serde writes the shortest digits of an f32, and null for what is not finite."""
    return float(str(np.float32(value))) if math.isfinite(value) else None


class Shard:
    def __init__(self, model, tokenizer, settings):
        self.generated_tokens = 0  # lets a test see that work stops when its client leaves
        self._base = Network(model)
        self._adapted = {name: Network(merged) for name, merged in settings.lora_adapters.items()}
        self._tokenizer = tokenizer
        self._settings = settings
        added = {id for id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special = added | set(tokenizer.all_special_ids)
        # The generation config counts only if it holds a list, and only for flash models.
        ends = model.generation_config.eos_token_id
        self._ends = ends if settings.flash and isinstance(ends, list) else [tokenizer.eos_token_id]

    def encode(self, inputs, add_special_tokens, truncate):
        """The shard tokenizes the text again, and its ids are not always those that the router counted."""
        backend = self._tokenizer.backend_tokenizer
        add_special_tokens = add_special_tokens or not self._settings.flash  # the fallback never reads the switch
        encoding = backend.encode(inputs, add_special_tokens=False)
        added = backend.num_special_tokens_to_add(is_pair=False) if add_special_tokens else 0
        encoding.truncate(max((truncate or self._settings.max_input_tokens) - added, 0), direction="left")
        ids = tuple(backend.post_process(encoding, add_special_tokens=add_special_tokens).ids)
        if self._settings.old and self._settings.flash:
            # 2.0.4 drops one of two leading BOS, and its look at the second id fails when there is none.
            bos = self._tokenizer.bos_token_id
            if ids == (bos,):
                message = "Request failed during generation: Server error: list index out of range"
                raise Refused(message, "generation", 424)
            if ids[:2] == (bos, bos):
                return ids[1:]
        return ids

    def generate(self, ids, p, max_new_tokens, literals):
        settings = self._settings
        network = self._adapted.get(p.get("adapter_id"), self._base)  # an unknown name gets the base model
        prefill = self._prefill(ids, network) if p["decoder_input_details"] else []
        generator = torch.Generator().manual_seed(p["seed"]) if sampling.samples(p) else None
        # Under five prompt tokens `context` is negative and counts from the end, as in TGI, which can lose text.
        start, context, read = len(ids), len(ids) - 5, len(ids)
        output = ""
        for count in itertools.count(1):
            logits = network.next_logits(ids)
            scores = sampling.process(logits, ids, p, self._allowed(literals), settings.flash)
            if settings.has_neighbour:
                scores = sampling.without_float16_tail(scores)
            id = sampling.pick(scores, generator)
            ids += (id,)
            self.generated_tokens += 1
            if literals:
                spelling = self._spellings.get(id, "")
                literals = [rest.removeprefix(spelling) for rest in literals if rest.startswith(spelling)]
            if text := self._added_text(ids, context, read):
                context, read = read, len(ids)
            output += text

            logprobs = scores.log_softmax(-1)
            step = Step(self._token(id, text, float(logprobs[id])), [], prefill if count == 1 else [])
            if p["top_n_tokens"]:
                best = sampling.top(logprobs if settings.flash else logits.log_softmax(-1), p["top_n_tokens"])
                step.top_tokens = [self._token(other, self._alone(other), value) for other, value in best]
            # utils/tokens.py: length wins over EOS, and a stop must end the text or precede its final newline.
            if count >= max_new_tokens:
                step.finish_reason = "length"
            elif id in self._ends:
                step.finish_reason = "eos_token"
            elif any(re.search(re.escape(stop) + "$", output) for stop in p["stop"]):
                step.finish_reason = "stop_sequence"
            if step.finish_reason:
                step.text = self._added_text(ids, start - 1, start, skip_special_tokens=True)
                step.seed = p["seed"] if generator else None
                yield step
                return
            yield step

    def _prefill(self, ids, network):
        settings = self._settings
        if settings.is_encoder_decoder:
            return [{"id": 0, "text": self._alone(0), "logprob": None}]
        if settings.flash and not (settings.enable_prefill_logprobs or settings.old):
            return []
        pairs = zip(ids, [math.nan, *network.score(ids)], strict=True)
        return [{"id": id, "text": self._alone(id), "logprob": wire_float(value)} for id, value in pairs]

    def _added_text(self, ids, context, read, **options):
        """What the ids from `read` on add to the text: nothing at all while it ends inside a character."""
        before = self._tokenizer.decode(list(ids[context:read]), **options)
        after = self._tokenizer.decode(list(ids[context:]), **options)
        return "" if after.endswith("\ufffd") else after[len(before) :]

    def _alone(self, id):
        return self._tokenizer.decode([id], clean_up_tokenization_spaces=False)

    def _token(self, id, text, logprob):
        return {"id": id, "text": text, "logprob": wire_float(logprob), "special": id in self._special}

    def _allowed(self, literals):
        """Every token that continues a literal, in any tokenization, and EOS once one is complete."""
        if not literals:
            return None
        prefixes = {rest[: end + 1] for rest in literals for end in range(len(rest))}
        allowed = [id for id, spelling in self._spellings.items() if spelling in prefixes]
        return [*allowed, self._tokenizer.eos_token_id] if "" in literals else allowed

    @functools.cached_property
    def _spellings(self):
        """utils/logits_process.py puts back the space that SentencePiece drops."""
        return {
            id: " " * (piece.startswith("▁") or piece == "<0x20>") + self._tokenizer.convert_tokens_to_string([piece])
            for piece, id in self._tokenizer.get_vocab().items()
            if id not in self._special
        }
