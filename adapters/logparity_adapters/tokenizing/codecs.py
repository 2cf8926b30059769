"""The tokenizer formats, each as a splitter of text and a vocabulary."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec
import sentencepiece
import tokenizers

from logparity_adapters.tokenizing import tekken
from logparity_contract.errors import SetupError
from logparity_contract.vocabulary import Vocabulary, byte_level_bytes, is_byte_fallback, sentencepiece_bytes

_LARGEST_FILE = 2**27


class Splitting(Enum):
    """How far a codec's files say how text is split into words."""

    DEFINED = auto()
    NAMED = auto()  # the pattern is ours, and the server's tokenizer may also normalise text
    GUESSED = auto()


class Codec(ABC):
    """Neither method adds special tokens; both read their text as special."""

    vocabulary: Vocabulary
    splitting = Splitting.DEFINED

    @abstractmethod
    def ids(self, text: str) -> list[int]: ...

    @abstractmethod
    def offsets(self, text: str) -> list[int]:
        """The character at which each token starts."""


# By their files' digests, so that a probe shares the one that the profile before it has.
_IN_USE: WeakValueDictionary[bytes, Codec] = WeakValueDictionary()


def shared_codec(definition: bytes, parse: Callable[[], Codec]) -> Codec:
    digest = hashlib.sha256(definition).digest()
    return _IN_USE.get(digest) or _IN_USE.setdefault(digest, parse())


def read_whole(path: Path) -> bytes:
    if path.stat().st_size > _LARGEST_FILE:
        raise ValueError("it is too large to be a tokenizer")
    return path.read_bytes()


def read_codec(path: Path) -> Codec:
    """For the formats that hold a whole tokenizer in one file."""
    data = read_whole(path)
    try:
        return shared_codec(data, lambda: _parse(path.name, data))
    except SetupError:
        raise
    except Exception as error:  # `tokenizers` raises plain Exception
        raise ValueError("it is damaged, or no tokenizer") from error


def _parse(name: str, data: bytes) -> Codec:
    if name == tekken.FILE_NAME:
        return JsonCodec(tekken.as_tokenizer_json(json.loads(data)))
    return JsonCodec(data.decode()) if data.lstrip().startswith(b"{") else SentencePieceCodec(data)


class _Definition(msgspec.Struct):
    """Only this part is read here. As Python objects the rest would take several times the file's size."""

    decoder: object = None


class JsonCodec(Codec):
    """A `tokenizer.json`: byte-level BPE, or a converted SentencePiece model."""

    def __init__(self, definition: str, splitting: Splitting = Splitting.DEFINED) -> None:
        self.splitting = splitting
        self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        decoder = json.dumps(msgspec.json.decode(definition, type=_Definition).decoder, ensure_ascii=False)
        byte_level = '"ByteLevel"' in decoder
        if not byte_level and "▁" not in decoder:
            raise SetupError("The tokenizer is neither byte-level BPE nor SentencePiece, so its bytes are unknown.")

        ordinary = self._tokenizer.get_vocab(with_added_tokens=False)
        added = self._tokenizer.get_added_tokens_decoder()
        pieces: list[bytes | None] = [None] * (max([*ordinary.values(), *added]) + 1)
        for piece, token in ordinary.items():
            pieces[token] = byte_level_bytes(piece) if byte_level else sentencepiece_bytes(piece)
        for token, entry in added.items():
            literal = byte_level or entry.special
            pieces[token] = entry.content.encode() if literal else sentencepiece_bytes(entry.content)
        self.vocabulary = Vocabulary(
            pieces,
            [token for token, entry in added.items() if entry.special],
            byte_fallbacks=()
            if byte_level
            else [token for piece, token in ordinary.items() if is_byte_fallback(piece)],
            dummy_space=not byte_level and _adds_dummy_space(self, pieces),
        )

    def ids(self, text: str) -> list[int]:
        # Unlike `encode`, the batch form lets other threads run.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def words(self, text: str) -> list[list[int]]:
        """The same ids, in the groups between which nothing is merged."""
        (encoding,) = self._tokenizer.encode_batch([text], add_special_tokens=False)
        groups = groupby(zip(encoding.word_ids, encoding.ids, strict=True), key=itemgetter(0))
        return [[token for _, token in group] for _, group in groups]

    def offsets(self, text: str) -> list[int]:
        spans = self._tokenizer.encode_batch([text], add_special_tokens=False)[0].offsets
        # Some tokenizers leave a token's leading space out of its span.
        ends = [0, *(end for _, end in spans)]
        return [min(start, previous_end) for (start, _), previous_end in zip(spans, ends, strict=False)]


class SentencePieceCodec(Codec):
    def __init__(self, model: bytes) -> None:
        self._processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        names: list[str] = [processor.id_to_piece(token) for token in range(processor.vocab_size())]
        self._special = {
            name: token
            for token, name in enumerate(names)
            if processor.is_control(token) or processor.is_unknown(token)
        }
        # SentencePiece itself never reads text as a special token; servers do.
        self._special_text = re.compile(f"({'|'.join(map(re.escape, sorted(self._special, key=len, reverse=True)))})")
        pieces: list[bytes | None] = [sentencepiece_bytes(name) for name in names]
        self.vocabulary = Vocabulary(
            pieces,
            self._special.values(),
            byte_fallbacks=[token for token in range(len(names)) if processor.is_byte(token)],
            dummy_space=_adds_dummy_space(self, pieces),
        )

    def ids(self, text: str) -> list[int]:
        ids: list[int] = []
        for part in self._special_text.split(text):
            ids += [self._special[part]] if part in self._special else self._processor.encode(part)
        return ids

    def offsets(self, text: str) -> list[int]:
        offsets, start = [], 0
        for part in self._special_text.split(text):
            if part in self._special:
                offsets.append(start)
            else:
                spans = self._processor.encode(part, return_type="offset_mapping")["offsets"]
                offsets += [start + begin for begin, _ in spans]
            start += len(part)
        return offsets


def _adds_dummy_space(codec: Codec, pieces: list[bytes | None]) -> bool:
    return (pieces[codec.ids("a")[0]] or b"").startswith(b" ")
