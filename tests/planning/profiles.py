"""Profiles for the planner's tables. Each differs from `RAW` in what its name says."""

from dataclasses import replace

from logparity_contract.clauses import Repair
from logparity_contract.entries import Kind
from logparity_contract.formats import MessageStyle, Region, ReplyFormat, literal
from logparity_contract.profile import ChatRoute, Logprobs, Media, PlainChat, Profile, Routes, Sampler, Scoring, Tokens
from logparity_contract.sampling import NEUTRAL_SAMPLING, SamplingSetting, View

_PLAIN_FIELDS = frozenset({*NEUTRAL_SAMPLING, "messages", "max_tokens", "logit_bias"})
_SCORING = Scoring(reuses_prefix=True, while_generating=True)
_CHAT_ROUTE = ChatRoute(
    gives_tokens=True, gives_values=True, streams_entries=True, scores_prompt=True, keeps_stop_entries=True
)
_THOUGHT = Region(Kind.REASONING, literal("<think>"), literal("</think>"))
_READ_BY_US = PlainChat(fields=None, style=MessageStyle(format=ReplyFormat(regions=(_THOUGHT,))))
_SEES = Media(has_ids=True, scores=True)
_TEMPERED = View(
    SamplingSetting.TEMPERATURE | SamplingSetting.BIAS | SamplingSetting.PENALTIES | SamplingSetting.GRAMMAR,
    SamplingSetting.OTHER,
)

RAW = Profile(
    backend="test",
    version=None,
    context_length=100,
    logprobs=Logprobs(views=(View(),), max_alternatives=20),
    scoring=_SCORING,
    sampler=Sampler(
        applies_bias=True,
        applies_penalties=True,
        applies_stop_ids=True,
        combines_stops=True,
        chat_defaults=NEUTRAL_SAMPLING,
        completion_defaults=NEUTRAL_SAMPLING,
    ),
    tokens=Tokens(gives_ids=True, knows_prompts=True, truncates_prompts=False),
    routes=Routes(
        completes=True,
        streams_entries=True,
        chat=_CHAT_ROUTE,
        plain_chat=PlainChat(fields=_PLAIN_FIELDS),
    ),
)


def _with(scoring=_SCORING, **facts):
    """Each fact goes to the group that has a field of its name."""
    groups = {}
    for name in ("logprobs", "sampler", "tokens", "routes"):
        group = getattr(RAW, name)
        groups[name] = replace(group, **{fact: facts.pop(fact) for fact in list(facts) if hasattr(group, fact)})
    assert not facts
    return replace(RAW, scoring=scoring, **groups)


PROFILES = {
    "raw": RAW,
    "tempered": _with(views=(_TEMPERED,)),
    "tempered, cannot score": _with(views=(_TEMPERED,), scoring=None),
    "tempered, scorer": _with(views=(_TEMPERED,), scoring=Scoring(reuses_prefix=True, delegate=Repair.LOCAL_SCORER)),
    "tempered, inexact scorer": _with(
        views=(_TEMPERED,), scoring=Scoring(reuses_prefix=True, delegate=Repair.REMOTE_SCORER, exact=False)
    ),
    "processed": _with(views=(View(SamplingSetting.ALL),)),
    "processed, unknown defaults": _with(views=(View(SamplingSetting.ALL),), chat_defaults={}, completion_defaults={}),
    "every mode": _with(
        views=(View(), View(SamplingSetting.TEMPERATURE), View(SamplingSetting.ALL)), clamps_temperature=False
    ),
    "logits": _with(views=()),
    "logits, cannot score": _with(views=(), scoring=None),
    "cannot score": _with(scoring=None),
    "scores apart": _with(scoring=Scoring(reuses_prefix=True)),
    "scores alone": _with(scoring=Scoring(reuses_prefix=False, alone=True)),
    "lists all": _with(scoring=replace(_SCORING, lists_all=True)),
    "tempered, tempers": _with(views=(_TEMPERED,), scoring=replace(_SCORING, tempers=True, gives_ranks=True)),
    "five alternatives": _with(max_alternatives=5),
    "no bias": _with(applies_bias=False, applies_penalties=False),
    "other penalties": _with(applies_penalties=False),
    "biased, cannot score": _with(views=(View(SamplingSetting.BIAS),), applies_penalties=False, scoring=None),
    "no ids": _with(gives_ids=False),
    "unknown split": _with(knows_prompts=False),
    "unknown split, no bias": _with(knows_prompts=False, applies_bias=False),
    "chat only": _with(completes=False),
    "text only": _with(takes_media=False),
    "sees": replace(RAW, media=_SEES),
    "tempered, sees": replace(_with(views=(_TEMPERED,)), media=_SEES),
    "tempered, sees without ids": replace(_with(views=(_TEMPERED,)), media=Media(scores=True)),
    "tempered, sees, scorer": replace(
        _with(views=(_TEMPERED,), scoring=Scoring(reuses_prefix=True, delegate=Repair.LOCAL_SCORER)), media=_SEES
    ),
    "sees on the token route": replace(_with(chat=None), media=replace(_SEES, on_token_route=True)),
    "streams lose entries": _with(
        streams_entries=False, chat=replace(_CHAT_ROUTE, streams_entries=False, scores_prompt=False)
    ),
    "ignores min_p": _with(ignored_fields=frozenset({"min_p"})),
    "ended by top_k": _with(fatal_fields=frozenset({"top_k"})),
    "own fields": _with(unfollowed_fields=frozenset({"image_data"})),
    "no template": _with(plain_chat=None, chat=None),
    "no chat route": _with(chat=None),
    "simple chat": _with(plain_chat=PlainChat(fields=_PLAIN_FIELDS, simple_only=True)),
    "chat route without values": _with(chat=replace(_CHAT_ROUTE, gives_values=False)),
    "chat route without tokens": _with(chat=replace(_CHAT_ROUTE, gives_tokens=False)),
    "chat route ignores top_k": _with(chat=replace(_CHAT_ROUTE, ignored_fields=frozenset({"top_k"}))),
    "stops garble calls": _with(chat=replace(_CHAT_ROUTE, stops_mislead_parser=True)),
    "free tools": _with(views=(View(SamplingSetting.GRAMMAR),), chat=replace(_CHAT_ROUTE, leaves_tools_free=True)),
    "tools may be bound": _with(views=(View(SamplingSetting.GRAMMAR),)),
    "cannot force calls": _with(forces_calls=False),
    "garbles drafts": _with(garbles_drafts=True),
    "no stop ids": _with(applies_stop_ids=False),
    "stops do not wait": _with(combines_stops=False),
    "thinks": _with(applies_penalties=False, plain_chat=_READ_BY_US),
    # Only that it continues text is known. Every other fact has its default.
    "unknown": replace(
        RAW,
        logprobs=Logprobs(views=(View(unsure=SamplingSetting.ALL),), max_alternatives=20),
        sampler=Sampler(),
        tokens=Tokens(),
        routes=Routes(completes=True, chat=ChatRoute()),
    ),
}
