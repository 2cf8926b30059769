"""Which headers cross the proxy. All do, but those that describe one connection or one body."""

from collections.abc import Iterable, Mapping

RawHeaders = Iterable[tuple[bytes, bytes]]
ReplyHeaders = Mapping[bytes, list[bytes]]  # by name in lower case

_HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authenticate", b"proxy-authorization"}
    | {b"te", b"trailer", b"transfer-encoding", b"upgrade", b"http2-settings"}
)
_OF_A_BODY = frozenset(
    {b"content-type", b"content-length", b"content-encoding", b"content-range", b"content-md5", b"content-digest"}
    | {b"digest", b"repr-digest", b"etag", b"last-modified", b"accept-ranges", b"range"}
    | {b"if-match", b"if-none-match", b"if-modified-since", b"if-unmodified-since", b"if-range"}
)
# The proxy or its transport writes these anew.
_WRITTEN_UP = frozenset({b"host", b"content-length", b"accept-encoding", b"expect", b"authorization", b"x-request-id"})
_WRITTEN_BACK = frozenset(
    {b"date", b"server", b"x-request-id", b"x-logparity-mode", b"x-logparity-repairs", b"x-logparity-timing"}
)

# By whether the body passes untouched.
_HELD_UP = {True: _HOP_BY_HOP | _WRITTEN_UP, False: _HOP_BY_HOP | _WRITTEN_UP | _OF_A_BODY}
_HELD_BACK = {True: _HOP_BY_HOP | _WRITTEN_BACK, False: _HOP_BY_HOP | _WRITTEN_BACK | _OF_A_BODY}


def going_up(headers: RawHeaders, *, same_body: bool = False) -> dict[str, str]:
    passed = {}
    for name, values in _without(headers, _HELD_UP[same_body]).items():
        value = (b"; " if name == b"cookie" else b", ").join(values).decode("latin-1")
        if fits_header(value):
            passed[name.decode("latin-1")] = value
    return passed


def coming_back(headers: RawHeaders, *, same_body: bool = False) -> ReplyHeaders:
    return _without(headers, _HELD_BACK[same_body])


def fits_header(value: str) -> bool:
    return value.isascii() and value.isprintable()


def _without(headers: RawHeaders, held: frozenset[bytes]) -> dict[bytes, list[bytes]]:
    kept: dict[bytes, list[bytes]] = {}
    for_this_hop = []
    for spelled, value in headers:
        name = spelled.lower()
        if name not in held:
            kept.setdefault(name, []).append(value)
        elif name == b"connection":
            for_this_hop += value.lower().split(b",")
    for name in for_this_hop:
        kept.pop(name.strip(), None)
    return kept
