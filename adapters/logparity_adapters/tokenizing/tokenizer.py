"""A tokenizer that is known to agree with its server, and the base of models that use one."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import jinja2

from logparity_adapters.tokenizing.codecs import Codec, read_codec
from logparity_adapters.tokenizing.files import ModelFiles, find_files
from logparity_adapters.tokenizing.template import ChatTemplate
from logparity_contract.backend import Caller, Model
from logparity_contract.entries import Json
from logparity_contract.errors import InvalidRequest, SetupError
from logparity_contract.prompt import Prompt

# A server's ids for a text, with its default special tokens.
ServerEncode = Callable[[str, Caller], Awaitable[list[int]]]

_SPECIAL_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_INLINE_CHARACTERS = 2000  # about a millisecond; longer texts leave the event loop
_PLAIN_SAMPLE = "The quick brown fox jumps over extraordinarily lazy dogs"
# Where two readings of one vocabulary tend to part: spaces, digits, case, marks and scripts.
_HARD_SAMPLES = (
    "  It's  1234567 or 3.14,\tWE'RE told!\n\n\n    x = y[0]  2\r\n"
    "  caf\u00e9 na\u00efve \u4f60\u597d \U0001f999 a/b.\n ",
    " one",
)


class Tokenizer:
    def __init__(self, codec: Codec, config: Json, source: str) -> None:
        self.source = source
        self.vocabulary = codec.vocabulary
        self._codec = codec
        self._before: list[int] = []
        self._after: list[int] = []
        self._server_encode: ServerEncode | None = None

        named = {role: config[role] for role in _SPECIAL_ROLES if config.get(role)}
        special_tokens = {role: text["content"] if isinstance(text, dict) else text for role, text in named.items()}
        template = config.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        if isinstance(template, dict):
            template = template.get("default")
        try:
            self.template = ChatTemplate(template, special_tokens) if template else None
        except jinja2.TemplateError:
            self.template = None  # the server may still render it
        self.info: Json = {
            "tokenizer_class": config.get("tokenizer_class", type(codec).__name__),
            **dict.fromkeys(_SPECIAL_ROLES),
            **special_tokens,
            "chat_template": template,
        }

    @classmethod
    async def load(cls, sources: Sequence[str]) -> tuple["Tokenizer", ModelFiles]:
        def read() -> tuple[Tokenizer, ModelFiles]:
            files = find_files(sources)
            return cls(read_codec(files.tokenizer), files.tokenizer_config(), files.source), files

        return await asyncio.to_thread(read)

    def resize(self, size: int) -> None:
        self.vocabulary = self.vocabulary.resized(size)

    async def match(self, server_encode: ServerEncode, caller: Caller) -> None:
        """Check the vocabulary against the server, and learn which special tokens the server adds to a text.

        With the same vocabulary, a server may still split text in another way. It is then asked for every text.
        """
        ours, theirs = self._codec.ids(_PLAIN_SAMPLE), await server_encode(_PLAIN_SAMPLE, caller)
        start = next((i for i in range(len(theirs)) if theirs[i : i + len(ours)] == ours), None)
        if start is None:
            raise self._disagreement(ours, theirs)
        self._before, self._after = theirs[:start], theirs[start + len(ours) :]

        vocabulary = self._codec.vocabulary
        special = [token for token in range(vocabulary.size) if vocabulary.is_special(token)]
        names = [vocabulary.literal(token).decode() for token in dict.fromkeys([*special[:12], *special[-4:]])]
        for sample in (*_HARD_SAMPLES, "a" + "b ".join(names) + " c"):
            ours, theirs = self._wrap(self._codec.ids(sample)), await server_encode(sample, caller)
            if ours != theirs:
                if vocabulary.join(ours).replace(b" ", b"") != vocabulary.join(theirs).replace(b" ", b""):
                    raise self._disagreement(ours, theirs)
                self._server_encode = server_encode

    async def encode(self, text: str, caller: Caller, *, add_special_tokens: bool = True) -> Prompt:
        if self._server_encode is not None and text:
            wrapped = await self._server_encode(text, caller)
            own = wrapped[len(self._before) : len(wrapped) - len(self._after)]
        elif len(text) <= _INLINE_CHARACTERS:
            own = self._codec.ids(text)
        else:
            own = await asyncio.to_thread(self._codec.ids, text)
        before, after = self._added_to(own) if add_special_tokens else ([], [])

        def offsets() -> list[int] | None:
            starts = self._codec.offsets(text)
            return [0] * len(before) + starts + [len(text)] * len(after) if self._codec.ids(text) == own else None

        return Prompt([*before, *own, *after], text, tokenizer_offsets=offsets)

    async def encode_chat(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        if self.template is None:
            raise InvalidRequest("messages", "this model has no chat template; use /v1/completions")
        text = self.template.render(fields)
        return await self.encode(text, caller, add_special_tokens=bool(fields.get("add_special_tokens")))

    def _wrap(self, own: list[int]) -> list[int]:
        return [*self._before, *own, *self._after]

    def _added_to(self, own: list[int]) -> tuple[list[int], list[int]]:
        """The default special tokens that the text does not already have (T4)."""
        before = [] if own[: len(self._before)] == self._before else self._before
        after = [] if own[len(own) - len(self._after) :] == self._after else self._after
        return before, after

    def _disagreement(self, ours: list[int], theirs: list[int]) -> SetupError:
        start = next((i for i, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), 0)
        return SetupError(
            f"The tokenizer of {self.source!r} is not the upstream's: where it has the ids {ours[start : start + 5]}, "
            f"the upstream has {theirs[start : start + 5]}. Pass --tokenizer with the served model's own."
        )


class TokenizedModel(Model):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = tokenizer.vocabulary
        self.tokenizer_info = tokenizer.info

    async def encode(self, text: str, caller: Caller, *, add_special_tokens: bool = True) -> Prompt:
        return await self.tokenizer.encode(text, caller, add_special_tokens=add_special_tokens)

    async def encode_chat(self, fields: Mapping[str, Any], caller: Caller) -> Prompt:
        return await self.tokenizer.encode_chat(fields, caller)
