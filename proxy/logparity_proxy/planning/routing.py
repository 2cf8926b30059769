"""Which of the server's routes a request takes, and who ends its text."""

from collections.abc import Mapping
from typing import Any

from logparity_contract.formats import MessageStyle
from logparity_contract.profile import ChatRoute, Profile, Sampler
from logparity_contract.requests import ChatRequest
from logparity_contract.sampling import GRAMMAR_FIELDS, NEUTRAL_SAMPLING, TOOL_FIELDS, forces_call

Fields = Mapping[str, Any]


def fits_token_route(request: ChatRequest, fields: Fields, profile: Profile) -> bool:
    plain = profile.routes.plain_chat
    return (
        plain is not None
        and (profile.media.on_token_route or not request.has_media)
        and (request.is_simple or not plain.simple_only)
        and (plain.fields is None or fields.keys() <= plain.fields)
        and plain.foreign_fields.isdisjoint(fields)
        and (request.continue_final_message or not plain.continues_only)
        # Where the token route has other defaults, it serves chat only if we know chat's.
        and (plain.has_chat_defaults or NEUTRAL_SAMPLING.keys() <= fields.keys())
        and (plain.binds_replies or not _needs_servers_grammar(fields, style_in_play(fields, profile)))
    )


def style_in_play(fields: Fields, profile: Profile) -> MessageStyle | None:
    """None where a reply on the token route would be all content."""
    style = profile.routes.plain_chat and profile.routes.plain_chat.style
    return style if style and (style.format.regions or not TOOL_FIELDS.isdisjoint(fields)) else None


def _needs_servers_grammar(fields: Fields, style: MessageStyle | None) -> bool:
    """Only the server can write one that leaves room for reasoning, or that demands a call."""
    may_reason = not fields.get("continue_final_message") or not TOOL_FIELDS.isdisjoint(fields)
    return style is not None and (forces_call(fields) or (may_reason and not GRAMMAR_FIELDS.isdisjoint(fields)))


def server_misses_stops(fields: Fields, sampler: Sampler) -> bool:
    if "stop_token_ids" in fields and not sampler.applies_stop_ids:
        return True
    are_combined = {"stop", "min_tokens"} <= fields.keys() or {"stop_token_ids", "ignore_eos"} <= fields.keys()
    return are_combined and not sampler.combines_stops


def stops_spoil_reply(fields: Fields, chat_route: ChatRoute | None, profile: Profile, *, stream: bool) -> bool:
    if "stop" not in fields or chat_route is None:
        return False
    is_parsed = "tools" in fields or profile.format.thought is not None
    return not chat_route.keeps_stop_entries or (stream and is_parsed and chat_route.stops_mislead_parser)
