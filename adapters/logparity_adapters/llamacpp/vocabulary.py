"""The vocabulary as the server itself spells it, so that nothing but the GGUF file is needed."""

from collections.abc import Sequence

from logparity_adapters.client.reading import expected_shape, token_ids
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.tokenizing.tokenizer import DefaultTokens
from logparity_contract.caller import Caller
from logparity_contract.entries import Json
from logparity_contract.vocabulary import Vocabulary

_BYTES = [bytes([value]) for value in range(256)]
_SEPARATOR = -1  # `/tokenize` hands ids back as they are


async def tokenize(
    upstream: Upstream, content: str | Sequence[str | int], caller: Caller, **options: bool
) -> list[int]:
    reply = await upstream.post("/tokenize", {"model": caller.model, "content": content, **options}, caller)
    with expected_shape():
        return token_ids(reply["tokens"])


async def tokenize_each(upstream: Upstream, texts: Sequence[str], caller: Caller, **options: bool) -> list[list[int]]:
    """In one call."""
    parts: list[list[int]] = [[]]
    for token in await tokenize(upstream, [part for text in texts for part in (text, _SEPARATOR)], caller, **options):
        if token == _SEPARATOR:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts[:-1]


async def read_vocabulary(upstream: Upstream, size: int, caller: Caller) -> tuple[Vocabulary, DefaultTokens]:
    every_id = {"model": caller.model, "content": list(range(size)), "with_pieces": True}
    pieces = _pieces(await upstream.post("/tokenize", every_id, caller))
    own, wrapped = await tokenize(upstream, "a", caller), await tokenize(upstream, "a", caller, add_special=True)
    start = wrapped.index(own[0])
    first_byte = next((token for token in range(size) if pieces[token : token + 256] == _BYTES), None)
    vocabulary = Vocabulary(
        pieces,
        await _special_tokens(upstream, pieces, caller),
        byte_fallbacks=() if first_byte is None else range(first_byte, first_byte + 256),
        dummy_space=(pieces[own[0]] or b"").startswith(b" "),
    )
    return vocabulary, DefaultTokens(wrapped[:start], wrapped[start + len(own) :])


@expected_shape()
def _pieces(reply: Json) -> list[bytes | None]:
    spelled = (token["piece"] for token in reply["tokens"])
    return [(piece.encode() if isinstance(piece, str) else bytes(piece)) or None for piece in spelled]


async def _special_tokens(upstream: Upstream, pieces: Sequence[bytes | None], caller: Caller) -> list[int]:
    """Those whose text is read as the token only while `parse_special` is on."""
    texts = {
        token: piece.decode(errors="replace")
        for token, piece in enumerate(pieces)
        if piece and len(piece) > 2 and piece[:1] in b"<[]"
    }
    readings = [await tokenize_each(upstream, list(texts.values()), caller, parse_special=on) for on in (True, False)]
    with expected_shape():
        return [token for token, on, off in zip(texts, *readings, strict=True) if on == [token] != off]
