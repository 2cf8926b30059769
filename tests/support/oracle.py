"""The truth: float32 log-softmax from plain transformers. It shares no code with the product."""

import math
from collections import Counter
from functools import cache, cached_property, lru_cache

import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


@cache
def oracle_for(name=SMOL):
    return Oracle(name)


class Oracle:
    """For models with a byte-level vocabulary."""

    def __init__(self, name):
        transformers.logging.disable_progress_bar()
        self.name = name
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.special = {token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special}
        self._logits = lru_cache(16)(self._forward)

    @cached_property
    def model(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.name, dtype=torch.float32).eval()

    def logits(self, ids):
        """Row i is for the token after `ids[i]`."""
        return self._logits(tuple(ids))

    def logprobs(self, ids):
        return self.logits(ids).log_softmax(-1)

    def encode(self, text):
        return self.tokenizer.encode(text)

    def token(self, text):
        (token,) = self.tokenizer.encode(text, add_special_tokens=False)
        return token

    def render(self, request):
        continues = request.get("continue_final_message", False)
        return self.tokenizer.apply_chat_template(
            request["messages"],
            tools=request.get("tools"),
            add_generation_prompt=request.get("add_generation_prompt", not continues),
            continue_final_message=continues,
            tokenize=False,
        )

    def encode_chat(self, request):
        return self.tokenizer.encode(self.render(request), add_special_tokens=False)

    @cached_property
    def pieces(self):
        byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
        names = self.tokenizer.convert_ids_to_tokens(range(len(self.tokenizer)))
        return [n.encode() if i in self.special else bytes(map(byte_of.get, n)) for i, n in enumerate(names)]

    @cached_property
    def by_bytes(self):
        return {piece: token for token, piece in enumerate(self.pieces)}

    @cached_property
    def by_legacy_name(self):
        return {self.spell(token, "bytes:"): token for token in range(len(self.pieces))}

    def spell(self, token, prefix=""):
        try:
            return self.pieces[token].decode()
        except UnicodeDecodeError:
            return prefix + "".join(chr(b) if 32 <= b < 127 else f"\\x{b:02x}" for b in self.pieces[token])

    def sampling_logits(self, logits, request, generated, slack=0.0):
        """What OpenAI's sampling fields make of one row. `slack` keeps tokens that rounding could cut."""
        logits = logits.clone()
        bias = request.get("logit_bias") or {}
        for key, value in enumerate(bias) if isinstance(bias, list) else bias.items():
            if value:
                logits[int(key) if str(key).isdigit() else self.by_bytes[key.encode()]] += value
        for token, count in Counter(generated).items():
            logits[token] -= request.get("presence_penalty", 0) + request.get("frequency_penalty", 0) * count
        if request.get("ignore_eos") is None and len(generated) < request.get("min_tokens", 0):
            logits[self.tokenizer.eos_token_id] = -math.inf
        if request.get("temperature") == 0:
            return logits
        logits /= request.get("temperature", 1)
        if request.get("top_k", -1) > 0:
            logits[logits < logits.topk(request["top_k"]).values[-1] - slack] = -math.inf
        if request.get("top_p", 1) < 1:
            probabilities, order = logits.double().softmax(-1).sort(descending=True)
            logits[order[1:][probabilities.cumsum(-1)[:-1] >= request["top_p"] + slack]] = -math.inf
        return logits

    @torch.inference_mode(False)
    def _forward(self, ids):
        with torch.no_grad():
            return self.model(torch.tensor([ids])).logits[0]
