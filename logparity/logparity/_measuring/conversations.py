"""Checks chat messages from a file, before any server is asked."""

from logparity_contract.entries import Json
from logparity_contract.errors import ApiError
from logparity_contract.requests import Conversation


def conversation_of(fields: Json) -> Json:
    """The fields that a chat template reads. A ValueError says what is wrong with them."""
    given = {
        name: fields[name] for name in ("messages", "tools", "chat_template_kwargs") if fields.get(name) is not None
    }
    try:
        conversation = Conversation.from_json(given)
    except ApiError as error:
        raise ValueError(error.message.removesuffix(".")) from None
    if conversation.has_media:
        raise ValueError("only text can be scored, and a message has another kind of part")
    return given
