"""Parses a whole chat reply without building a dictionary and a list of bytes for each of its alternatives.

That halves the time for a long reply. But a typed decoder drops the fields that it does not know, and those must be
passed on. So the decoder is made from the field names of the last reply, and takes only a reply with just those names.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import orjson

from logparity_adapters.client.reading import Data, check_reply, expected_shape, parse_reply
from logparity_contract.entries import Json


class Alternative(msgspec.Struct, gc=False):
    token: str
    logprob: float | None


class ChatEntry(msgspec.Struct, gc=False):
    logprob: float | None
    top_logprobs: list[Alternative]


class ChatLogprobs(msgspec.Struct):
    content: list[ChatEntry]


class ChatParser:
    def __init__(self) -> None:
        self._decode: Callable[[Data], Json] | None = None

    def parse(self, data: Data) -> Any:
        """As `parse_reply`, except that a choice's `logprobs` may be `ChatLogprobs`."""
        if self._decode is not None:
            try:
                return check_reply(self._decode(data))
            except (ValueError, RecursionError):
                pass  # it has other fields, or a fault that is named below
        reply = parse_reply(data)
        with expected_shape():
            if "logprobs" in (choice := reply["choices"][0]):
                self._decode = _decoder_for(list(reply), list(choice))
        return reply


def _decoder_for(reply_names: Sequence[str], choice_names: Sequence[str]) -> Callable[[Data], Json]:
    choice_type = _struct(choice_names, {"logprobs": ChatLogprobs | None})
    decoder = msgspec.json.Decoder(_struct(reply_names, {"choices": list[choice_type]}))  # type: ignore[valid-type]

    def decode(data: Data) -> Json:
        reply = _as_json(decoder.decode(data), reply_names, "choices")
        reply["choices"] = [_as_json(choice, choice_names, "logprobs") for choice in reply["choices"]]
        return reply

    return decode


def _struct(names: Sequence[str], types: Mapping[str, Any]) -> type[msgspec.Struct]:
    """The server's names need not be identifiers, so the attributes are numbered."""
    renamed = {f"field{number}": name for number, name in enumerate(names)}
    fields = [(attribute, types.get(name, msgspec.Raw)) for attribute, name in renamed.items()]
    return msgspec.defstruct("Reply", fields, rename=renamed, forbid_unknown_fields=True)


def _as_json(struct: msgspec.Struct, names: Sequence[str], typed: str) -> Json:
    """orjson reads the untyped fields, so that they come out the same on either path."""
    values = list(msgspec.structs.astuple(struct))
    place = names.index(typed)
    own, values[place] = values[place], b"null"
    fields = dict(zip(names, orjson.loads(b"[%s]" % b",".join(values)), strict=True))
    fields[typed] = own
    return fields
