"""Float32 transformers for the zoo's models, whose vocabularies have byte fallbacks, padding and added tokens."""

import re
from collections import defaultdict
from functools import cached_property

from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support.oracle import Oracle


class ZooOracle(Oracle):
    """`spaces_after_specials` is for servers of GGUF files, which put a dummy space after each special token."""

    def __init__(self, folder, *, spaces_after_specials=False):
        super().__init__(str(folder))
        self.is_sentencepiece = (folder / "tokenizer.model").exists()
        self.spaces_after_specials = spaces_after_specials and self.is_sentencepiece
        self.padding = set(range(len(self.tokenizer), self.model.config.vocab_size))
        self.added = set(self.tokenizer.added_tokens_decoder)
        self.special |= self.padding
        ends = self.model.generation_config.eos_token_id
        self.end_tokens = set(ends) if isinstance(ends, list) else {ends}
        self.default_variables = {}

    @cached_property
    def pieces(self):
        byte_of = {char: byte for byte, char in bytes_to_unicode().items()}

        def piece(token, name):
            if token in self.added:
                return name.encode()
            if not self.is_sentencepiece:
                return bytes(map(byte_of.get, name))
            return bytes.fromhex(name[3:5]) if re.fullmatch("<0x..>", name) else name.replace("▁", " ").encode()

        names = self.tokenizer.convert_ids_to_tokens(range(len(self.tokenizer)))
        return [piece(token, name) for token, name in enumerate(names)] + [b""] * len(self.padding)

    def spell(self, token, prefix=""):
        return f"token_id:{token}" if token in self.padding else super().spell(token, prefix)

    @cached_property
    def spelled(self):
        """For each spelling, in either API, the tokens that have it."""
        found = defaultdict(set)
        for token in range(len(self.pieces)):
            for name in (self.spell(token), self.spell(token, "bytes:")):
                found[name].add(token)
        return dict(found)

    def encode(self, text):
        ids = self._split(text)
        start = self.tokenizer.encode("")
        return ids if ids[: len(start)] == start else start + ids

    def render(self, request):
        continues = request.get("continue_final_message", False)
        variables = {"enable_thinking": request["reasoning_effort"] != "none"} if "reasoning_effort" in request else {}
        return self.tokenizer.apply_chat_template(
            request["messages"],
            tools=request.get("tools"),
            add_generation_prompt=request.get("add_generation_prompt", not continues),
            continue_final_message=continues,
            tokenize=False,
            **self.default_variables | variables | request.get("chat_template_kwargs", {}),
        )

    def encode_chat(self, request):
        return self._split(self.render(request))

    def _split(self, text):
        parts = re.split("(</?s>)", text) if self.spaces_after_specials else [text]
        return [token for part in parts for token in self.tokenizer.encode(part, add_special_tokens=False)]
