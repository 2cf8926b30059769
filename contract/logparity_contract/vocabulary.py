"""What each token id stands for, and how it is spelled in a reply (T1, T2)."""

import hashlib
import math
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from logparity_contract.errors import InvalidRequest, stray_token

_ABOVE_CHANCE = 20
_IDS_AT_ONCE = 2**16  # other threads get no turn inside `min`
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SHIFTED = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_SHIFTED)}
_CHAR_OF_BYTE = {byte: char for char, byte in _BYTE_OF_CHAR.items()}


def byte_level_piece(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHAR_OF_BYTE)


def byte_level_bytes(piece: str) -> bytes:
    """Byte-level BPE writes each byte as one printable character."""
    try:
        return bytes([_BYTE_OF_CHAR[char] for char in piece])
    except KeyError:
        return piece.encode()


def is_byte_fallback(piece: str) -> bool:
    return len(piece) == 6 and piece.startswith("<0x") and piece.endswith(">")


def sentencepiece_bytes(piece: str) -> bytes:
    return bytes.fromhex(piece[3:5]) if is_byte_fallback(piece) else piece.replace("▁", " ").encode()


class Vocabulary:
    """Token ids and their bytes.

    `size` is the width of the model's output layer. Ids that the tokenizer lacks (padding, or gaps, given as None)
    count as special tokens named `token_id:N`.
    """

    def __init__(
        self,
        pieces: Sequence[bytes | None],
        special: Collection[int],
        *,
        size: int | None = None,
        byte_fallbacks: Collection[int] = (),
        dummy_space: bool = False,
    ) -> None:
        self.size = len(pieces) if size is None else size
        self.dummy_space = dummy_space
        self._pieces = pieces
        self._special = frozenset(special)
        self._byte_fallbacks = frozenset(byte_fallbacks)

    def resized(self, size: int) -> "Vocabulary":
        return Vocabulary(
            self._pieces, self._special, size=size, byte_fallbacks=self._byte_fallbacks, dummy_space=self.dummy_space
        )

    def with_padding(self, padding: Collection[int]) -> "Vocabulary":
        pieces = [None if token in padding else piece for token, piece in enumerate(self._pieces)]
        return Vocabulary(
            pieces, self._special, size=self.size, byte_fallbacks=self._byte_fallbacks, dummy_space=self.dummy_space
        )

    def check(self, ids: Sequence[int], param: str) -> None:
        """An id outside the output layer ends some servers, so none may pass."""
        for start in range(0, len(ids), _IDS_AT_ONCE):
            part = ids[start : start + _IDS_AT_ONCE]
            if min(part) >= 0 and max(part) < self.size:
                continue
            stray = next(token for token in part if not 0 <= token < self.size)
            raise InvalidRequest(param, f"id {stray} is outside the vocabulary, which has {self.size} tokens")

    @property
    def special(self) -> frozenset[int]:
        """Without padding."""
        return self._special

    def is_special(self, token: int) -> bool:
        return token in self._special or self._piece(token) is None

    def is_padding(self, token: int) -> bool:
        return self._piece(token) is None

    def any_padding(self, tokens: Iterable[int]) -> bool:
        return None in map(self._piece, tokens)

    def special_among(self, tokens: Iterable[int]) -> frozenset[int]:
        return self._special.intersection(tokens)

    def may_be_its_twin(self, token: int, logprob: float | None) -> bool:
        """Whether a token that is known only by its spelling could be the byte fallback that is spelled alike.

        That is never trained for, so it cannot rise far above chance.
        """
        return self.literal(token) in self._spelled_twice and (logprob or 0) < math.log(_ABOVE_CHANCE / self.size)

    def literal(self, token: int) -> bytes:
        """The token's bytes, or a special token's literal text; empty for padding."""
        return self._piece(token) or b""

    def literals(self, tokens: Iterable[int]) -> list[bytes]:
        """`literal` of each, without a call for each."""
        literals, count = self._literals, len(self._pieces)
        return [literals[token] if 0 <= token < count else b"" for token in tokens]

    def own_bytes(self, token: int) -> bytes | None:
        return None if token in self._special else self._piece(token)

    def own_pieces(self, tokens: Iterable[int]) -> list[bytes | None]:
        """`own_bytes` of each, for ids that are known to be inside the vocabulary."""
        return list(map(self._own.__getitem__, tokens))

    def spell(self, token: int, *, escape_prefix: str = "") -> str:
        if type(token) is not int or not 0 <= token < self.size:
            raise stray_token()
        piece = self._piece(token)
        if piece is None:
            return f"token_id:{token}"
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return escape_prefix + "".join(chr(byte) if 0x20 <= byte < 0x7F else f"\\x{byte:02x}" for byte in piece)

    def find(self, piece: bytes) -> int | None:
        """The token with exactly these bytes (B2)."""
        return self._ids.get(piece)

    def join(self, tokens: Iterable[int]) -> bytes:
        """The bytes of a prompt, with special tokens written out and a dummy space removed (T4)."""
        data = b"".join(self.literals(tokens))
        return data.removeprefix(b" ") if self.dummy_space else data

    @cached_property
    def longest(self) -> int:
        """The most bytes that one token holds."""
        return max(len(piece) for piece in self._pieces if piece is not None)

    @cached_property
    def digest(self) -> bytes:
        """Differs where an id stands for other bytes."""
        return hashlib.blake2b(b"\xff\0".join(self._literals), digest_size=8).digest()

    def _piece(self, token: int) -> bytes | None:
        return self._pieces[token] if 0 <= token < len(self._pieces) else None

    @cached_property
    def _literals(self) -> list[bytes]:
        return [piece or b"" for piece in self._pieces]

    @cached_property
    def _own(self) -> list[bytes | None]:
        pieces = [*self._pieces, *[None] * (self.size - len(self._pieces))]
        for token in self._special.intersection(range(len(pieces))):
            pieces[token] = None
        return pieces

    @cached_property
    def _spelled_twice(self) -> frozenset[bytes]:
        return frozenset(
            self.literal(token) for token in self._byte_fallbacks if self.find(self.literal(token)) != token
        )

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        # Later ones win: ordinary tokens over special ones over byte fallbacks, and low ids over high.
        def precedence(token: int) -> tuple[bool, bool, int]:
            return token not in self._byte_fallbacks, token not in self._special, -token

        tokens = sorted(range(min(self.size, len(self._pieces))), key=precedence)
        return {piece: token for token in tokens if (piece := self._pieces[token])}
