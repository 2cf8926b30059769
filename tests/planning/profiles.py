"""Profiles for the planner's tables. Each differs from `RAW` in what its name says."""

from dataclasses import replace

from logparity_contract.influences import NEUTRAL_SAMPLING, Influence, View
from logparity_contract.profile import ChatRoute, PlainChat, Profile, Scoring

_PLAIN_FIELDS = frozenset({*NEUTRAL_SAMPLING, "messages", "max_tokens", "logit_bias"})
_SCORING = Scoring(reuses_prefix=True, while_generating=True)
_CHAT_ROUTE = ChatRoute(streams_entries=True, scores_prompt=True)
_TEMPERED = View(Influence.TEMPERATURE | Influence.BIAS | Influence.PENALTIES | Influence.GRAMMAR, Influence.OTHER)

RAW = Profile(
    backend="test",
    version=None,
    context_length=100,
    views=(View(),),
    scoring=_SCORING,
    chat_route=_CHAT_ROUTE,
    plain_chat=PlainChat(fields=_PLAIN_FIELDS),
    chat_defaults=NEUTRAL_SAMPLING,
    completion_defaults=NEUTRAL_SAMPLING,
)


def _with(**changes):
    return replace(RAW, **changes)


PROFILES = {
    "raw": RAW,
    "tempered": _with(views=(_TEMPERED,)),
    "tempered, cannot score": _with(views=(_TEMPERED,), scoring=None),
    "tempered, scorer": _with(views=(_TEMPERED,), scoring=Scoring(reuses_prefix=True, delegate="local")),
    "tempered, inexact scorer": _with(
        views=(_TEMPERED,), scoring=Scoring(reuses_prefix=True, delegate="remote", exact=False)
    ),
    "processed": _with(views=(View(Influence.ALL),)),
    "processed, unknown defaults": _with(views=(View(Influence.ALL),), chat_defaults={}, completion_defaults={}),
    "every mode": _with(views=(View(), View(Influence.TEMPERATURE), View(Influence.ALL)), clamps_temperature=False),
    "logits": _with(views=()),
    "logits, cannot score": _with(views=(), scoring=None),
    "cannot score": _with(scoring=None),
    "scores apart": _with(scoring=Scoring(reuses_prefix=True)),
    "five alternatives": _with(max_alternatives=5),
    "no bias": _with(applies_bias=False, applies_penalties=False),
    "other penalties": _with(applies_penalties=False),
    "no ids": _with(gives_ids=False),
    "unknown split": _with(knows_prompts=False),
    "unknown split, no bias": _with(knows_prompts=False, applies_bias=False),
    "chat only": _with(completes=False),
    "text only": _with(takes_media=False),
    "never relays": _with(relays=False),
    "no greedy n": _with(repeats_greedy=False),
    "streams lose entries": _with(streams_entries=False, chat_route=ChatRoute(streams_entries=False)),
    "ignores min_p": _with(ignored_fields=frozenset({"min_p"})),
    "no template": _with(plain_chat=None, chat_route=None),
    "no chat route": _with(chat_route=None),
    "simple chat": _with(plain_chat=PlainChat(fields=_PLAIN_FIELDS, simple_only=True)),
    "chat route without values": _with(chat_route=replace(_CHAT_ROUTE, gives_values=False)),
    "chat route without tokens": _with(chat_route=replace(_CHAT_ROUTE, gives_tokens=False)),
    "chat route ignores top_k": _with(chat_route=replace(_CHAT_ROUTE, ignored_fields=frozenset({"top_k"}))),
}
