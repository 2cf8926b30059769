"""A tokenizer that is known to agree with its server."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import jinja2

from logparity_adapters.tokenizing import files, gguf, gguf_file, tiktoken
from logparity_adapters.tokenizing.codecs import Codec, Splitting, read_codec
from logparity_adapters.tokenizing.files import Found, ModelFiles
from logparity_adapters.tokenizing.template import ChatTemplate
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError, Drift, InvalidRequest, NoTokenizer, Unsupported
from logparity_contract.offload import all_of, in_thread, offload, thread_pool
from logparity_contract.prompt import Prompt

# A server's ids for a text, with its default special tokens.
ServerEncode = Callable[[str, Caller], Awaitable[list[int]]]

_SPECIAL_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_INLINE_CHARACTERS = 2000  # about a millisecond; longer texts leave the event loop
_MEMORY_PER_BYTE = 310  # while a text is split, if each byte is a word
_ID_BYTES = 40
_CALLS_AT_ONCE = 16
_MESSAGE_SIZE = 1000  # rendering one takes about as long as parsing this much JSON
_THREADS = 4
_PLAIN_SAMPLE = "The quick brown fox jumps over extraordinarily lazy dogs"
# Where two readings of one vocabulary tend to part: spaces, digits, case, marks and scripts.
_HARD_SAMPLES = (
    "  It's  1234567 or 3.14,\tWE'RE told!\n\n\n    x = y[0]  2\r\n"
    "  caf\u00e9 na\u00efve \u4f60\u597d \U0001f999 a/b.\n ",
    " one",
)
# Where a split pattern of ours tends to part from the model's own: combining marks, Thai, Arabic, Hindi and Han.
_SCRIPT_SAMPLE = (
    "cafe\u0301 \u0e2a\u0e27\u0e31\u0e2a\u0e14\u0e35\u0e04\u0e23\u0e31\u0e1a "
    "\u0645\u064e\u0631\u0652\u062d\u064e\u0628\u064b\u0627 \u0928\u092e\u0938\u094d\u0924\u0947 "
    "\u4e2d\u6587camelCase\u7684\u3067\u3059 (x.y)\n//z"
)


@dataclass(frozen=True, slots=True)
class DefaultTokens:
    """The special tokens that a server puts around a text."""

    before: list[int]
    after: list[int]

    def wrap(self, own: Sequence[int]) -> list[int]:
        return [*self.before, *own, *self.after]

    def strip(self, wrapped: Sequence[int]) -> list[int]:
        return list(wrapped[len(self.before) : len(wrapped) - len(self.after)])

    def missing_from(self, own: list[int]) -> tuple[list[int], list[int]]:
        """Those that the text does not already have (T4)."""
        before = [] if own[: len(self.before)] == self.before else self.before
        after = [] if own[len(own) - len(self.after) :] == self.after else self.after
        return before, after


@dataclass(slots=True)
class _ServerSplitting:
    """Shared by a tokenizer's copies."""

    encode: ServerEncode | None = None
    is_different: bool = False  # it is then asked for every text
    checks_due: int = 0


class Tokenizer:
    def __init__(self, codec: Codec, config: Json, source: str) -> None:
        self.source = source
        self.vocabulary = codec.vocabulary
        self.declared_format = config.get("response_template")
        self.codec = codec
        self._defaults = DefaultTokens([], [])
        self._server = _ServerSplitting()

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
        """Every failure is a `NoTokenizer`."""
        found = await files.find_tokenizer(sources)
        try:
            return await in_thread(thread_pool(_THREADS, "logparity-tokenizer"), cls._read, found)
        except Exception as error:  # a wrong file can fail in any way, and `tokenizers` raises plain Exception
            raise files.unreadable(found, error) from error

    @classmethod
    def _read(cls, found: Found) -> tuple["Tokenizer", ModelFiles]:
        path = found.tokenizer
        if gguf_file.is_gguf(path):
            metadata = gguf_file.read_metadata(path)
            settings, own = files.settings_inside(found, metadata), gguf.tokenizer_part(metadata)
            tokenizer = cls(gguf.likeliest_codec(own), settings.tokenizer_config(), found.source)
            return tokenizer.with_padding(gguf.unused_tokens(own)), settings

        settings = files.settings_beside(found)
        config = settings.tokenizer_config()
        codec = tiktoken.read_codec(path, config) if tiktoken.is_tiktoken(path) else read_codec(path)
        tokenizer = cls(codec, config, found.source)
        # GPT-2 leaves its start token to transformers' code. A null, as Qwen has, says that there is none.
        start = settings.model_config().get("bos_token_id")
        if "bos_token" not in config and start in codec.vocabulary.special:
            tokenizer.info["bos_token"] = codec.vocabulary.literal(start).decode()
        return tokenizer, settings

    def resized(self, size: int) -> Self:
        """For a model whose output layer has this many ids."""
        resized = copy(self)
        resized.vocabulary = self.vocabulary.resized(size)
        return resized

    def with_padding(self, padding: Collection[int]) -> Self:
        """For a vocabulary that names the ids which only pad the output layer."""
        changed = copy(self)
        changed.vocabulary = self.vocabulary.with_padding(padding)
        return changed

    def with_codec(self, codec: Codec) -> Self:
        """For another way to split text into the same vocabulary."""
        changed = copy(self)
        changed.codec = codec
        return changed

    def with_template(self, template: ChatTemplate | None) -> Self:
        changed = copy(self)
        changed.template = template
        return changed

    def special_token(self, role: str) -> int | None:
        """The id of the `bos_token`, say."""
        return self.vocabulary.find((self.info[role] or "").encode())

    async def match(self, server_encode: ServerEncode, caller: Caller) -> None:
        """Check the vocabulary against the server, and learn which special tokens the server adds to a text.

        With the same vocabulary, a server may still split text in another way. It is then asked for every text.
        """
        try:
            ours, theirs = self.codec.ids(_PLAIN_SAMPLE), await server_encode(_PLAIN_SAMPLE, caller)
        except ApiError as error:
            if "skip_tokenizer_init" not in error.message:
                raise
            problem = "The upstream has no tokenizer to check ours against. Launch it without --skip-tokenizer-init."
            raise NoTokenizer(problem) from error
        start = next((i for i in range(len(theirs)) if theirs[i : i + len(ours)] == ours), None)
        if start is None:
            raise self._disagreement(ours, theirs)
        self._defaults = DefaultTokens(theirs[:start], theirs[start + len(ours) :])

        self._server = _ServerSplitting(server_encode)
        vocabulary = self.codec.vocabulary
        special = [token for token in range(vocabulary.size) if vocabulary.is_special(token)]
        names = [vocabulary.literal(token).decode() for token in dict.fromkeys([*special[:12], *special[-4:]])]
        for sample in (*_HARD_SAMPLES, "a" + "b ".join(names) + " c"):
            ours, theirs = self._defaults.wrap(self.codec.ids(sample)), await server_encode(sample, caller)
            if ours != theirs:
                if not self._spell_alike(ours, theirs):
                    raise self._disagreement(ours, theirs)
                self._server.is_different = True
        if not await self._splits_scripts_alike(server_encode, caller):
            self._server.is_different = True

    def check_next_texts(self, count: int) -> None:
        """A changed tokenizer may split our samples as before, and users' texts not."""
        self._server.checks_due = count

    async def _check(self, text: str, server_encode: ServerEncode, caller: Caller) -> None:
        self._server.checks_due -= 1
        try:
            theirs = await server_encode(text, caller)
        except ApiError as error:
            if not error.is_inconclusive:
                return
            self._server.checks_due += 1
            raise
        ours = self._defaults.wrap(self.codec.ids(text))
        if ours != theirs:
            self._server.is_different = True
            if not self._spell_alike(ours, theirs):
                raise Drift(Clause.T1, "The upstream's ids for a text do not spell it in the probed vocabulary")

    def _spell_alike(self, ours: list[int], theirs: list[int]) -> bool:
        join = self.codec.vocabulary.join
        return join(ours).replace(b" ", b"") == join(theirs).replace(b" ", b"")

    async def _splits_scripts_alike(self, server_encode: ServerEncode, caller: Caller) -> bool:
        """No sample can show that a guess is right for every text."""
        if self.codec.splitting is not Splitting.NAMED:
            return self.codec.splitting is Splitting.DEFINED
        return self._defaults.wrap(self.codec.ids(_SCRIPT_SAMPLE)) == await server_encode(_SCRIPT_SAMPLE, caller)

    async def match_counts(self, count: Callable[[str], Awaitable[int]]) -> bool:
        """The same, as far as it can be told, for a server that only says how many tokens a text has."""
        added = await count(_PLAIN_SAMPLE) - len(self.codec.ids(_PLAIN_SAMPLE))
        start = self.special_token("bos_token")
        self._defaults = DefaultTokens([start] if added == 1 and start is not None else [], [])
        further = [_SCRIPT_SAMPLE] if self.codec.splitting is Splitting.GUESSED else []
        for sample in (_PLAIN_SAMPLE, *_HARD_SAMPLES, *further):
            if await count(sample) != len(self._defaults.wrap(self.codec.ids(sample))):
                return False
        return True

    async def encode(self, text: str, caller: Caller, *, add_special_tokens: bool = True) -> Prompt:
        own = await self._split(text, caller)
        before, after = self._defaults.missing_from(own) if add_special_tokens else ([], [])

        def offsets() -> list[int] | None:
            starts = self.codec.offsets(text)
            return [0] * len(before) + starts + [len(text)] * len(after) if self.codec.ids(text) == own else None

        return Prompt([*before, *own, *after], text, tokenizer_offsets=offsets, opening=len(before), closing=len(after))

    async def encode_chat(
        self, fields: Mapping[str, Any], caller: Caller, render: Callable[[Mapping[str, Any]], str] | None = None
    ) -> Prompt:
        if self.template is None:
            raise InvalidRequest("messages", "this model has no chat template; use /v1/completions")
        size = _MESSAGE_SIZE * (len(fields["messages"]) + len(fields.get("tools") or ()))
        text = await offload(size, render or self.template.render, fields)
        return await self.encode(text, caller, add_special_tokens=bool(fields.get("add_special_tokens")))

    async def text_of(self, ids: Sequence[int], caller: Caller, known: str | None = None) -> str | None:
        """A text that a server which adds its default special tokens would split into exactly these ids."""
        texts = self._spellings(self._defaults.strip(ids))
        if known is not None:
            texts.insert(0, known.removeprefix(self.vocabulary.join(self._defaults.before).decode()))
        for text in dict.fromkeys(texts):
            if text and self._defaults.wrap(await self._split(text, caller)) == list(ids):
                return text
        return None

    async def rendering_of(self, ids: Sequence[int], caller: Caller) -> str | None:
        """A text that gives exactly these ids with nothing added, as a chat template's does."""
        for text in self._spellings(ids):
            if await self._split(text, caller) == list(ids):
                return text
        return None

    def _spellings(self, ids: Sequence[int]) -> list[str]:
        pieces = [self.vocabulary.literal(token) for token in ids]
        candidates = [self.vocabulary.join(ids)]
        if self.vocabulary.dummy_space:  # some tokenizers put one after each special token too
            opens = [True, *map(self.vocabulary.is_special, ids)]
            candidates.append(b"".join(p.removeprefix(b" ") if o else p for p, o in zip(pieces, opens, strict=False)))
        return [data.decode(errors="replace") for data in candidates]

    def end_tokens(self, settings: ModelFiles) -> frozenset[int]:
        stated = [self.special_token("eos_token")]
        for config in (settings.model_config(), settings.generation_config() or {}):
            ids = config.get("eos_token_id")
            stated += ids if isinstance(ids, list) else [ids]
        return frozenset(token for token in stated if token is not None)

    async def split_all(self, texts: Sequence[str], caller: Caller) -> list[list[int]]:
        server = self._server
        if (encode := server.encode) is not None:
            for text in filter(None, texts):
                if server.checks_due <= 0 or server.is_different:
                    break
                await self._check(text[-_INLINE_CHARACTERS:], encode, caller)
            if server.is_different:
                return await self._split_on_server(texts, encode, caller)
        if sum(map(len, texts)) <= _INLINE_CHARACTERS:
            return [self.codec.ids(text) for text in texts]
        sizes = [len(text.encode()) for text in texts]
        async with caller.memory.using(_MEMORY_PER_BYTE * max(sizes) + _ID_BYTES * sum(sizes)):
            return await in_thread(
                thread_pool(_THREADS, "logparity-tokenizer"), lambda: [self.codec.ids(text) for text in texts]
            )

    async def _split_on_server(self, texts: Sequence[str], encode: ServerEncode, caller: Caller) -> list[list[int]]:
        async def split(text: str) -> list[int]:
            return self._defaults.strip(await encode(text, caller)) if text else []

        return [await split(texts[0])] if len(texts) == 1 else await all_of(map(split, texts), _CALLS_AT_ONCE)

    async def _split(self, text: str, caller: Caller) -> list[int]:
        (ids,) = await self.split_all([text], caller)
        return ids

    def _disagreement(self, ours: list[int], theirs: list[int]) -> NoTokenizer:
        start = next((i for i, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), 0)
        return NoTokenizer(
            f"The tokenizer of {self.source!r} is not the upstream's: where it has the ids {ours[start : start + 5]}, "
            f"the upstream has {theirs[start : start + 5]}. Pass --tokenizer with the served model's own."
        )


def unspellable() -> Unsupported:
    return Unsupported(
        Clause.L4, "The backend takes only text, and no text gives these ids", "Send text", param="prompt"
    )
