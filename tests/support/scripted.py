"""Runs the pipeline on replies that a test scripts, in a published model's format. No server or model is involved."""

import asyncio
import re
from dataclasses import dataclass, replace
from functools import cache, cached_property
from unittest.mock import AsyncMock

from logparity_adapters.formats.finding import Evidence, probe_format
from logparity_adapters.tokenizing.template import ChatTemplate
from logparity_contract.backend import Driver, Model
from logparity_contract.caller import Caller
from logparity_contract.entries import Chunk, Entry, Kind
from logparity_contract.formats import MessageStyle
from logparity_contract.profile import ChatRoute, Logprobs, PlainChat, Profile, Routes, Sampler
from logparity_contract.prompt import Prompt
from logparity_contract.requests import ChatRequest
from logparity_contract.sampling import NEUTRAL_SAMPLING, View
from logparity_contract.vocabulary import Vocabulary
from logparity_proxy.config import Policy
from logparity_proxy.generation import pipeline
from logparity_proxy.planning.planner import make_plan
from tests.support import archive

END = "<end>"
SPECIAL = [END, "<pad>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>"]
SPECIAL += ["<|channel>", "<channel|>", "[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
_TURN_ENDS = ["<|im_end|>", "<|eot_id|>", "<｜end▁of▁sentence｜>", "<|tool_response>", "</s>"]
_SPLIT = re.compile("|".join([*map(re.escape, SPECIAL), r"<[^<>\s]+>", r" ?\w+", r"\n+", "."]), re.DOTALL)
_PIECES = [name.encode() for name in (*SPECIAL, *_TURN_ENDS)]  # further ones are added as tests spell them


class _Growing(Vocabulary):
    def id_of(self, piece):
        if piece not in _PIECES:
            _PIECES.append(piece)
            # A real vocabulary never changes, so it keeps what it has worked out. This one must forget it.
            for name, member in vars(Vocabulary).items():
                if isinstance(member, cached_property):
                    vars(self).pop(name, None)
        return _PIECES.index(piece)


VOCABULARY = _Growing(_PIECES, range(len(_PIECES)), size=10**6)
PADDING = VOCABULARY.size - 1
_CHAT_ROUTE = ChatRoute(gives_tokens=True, gives_values=True, streams_entries=True, keeps_stop_entries=True)


def tokens_of(*parts):
    """A text is split into words and tags. Bytes are one token, and a number is an id."""
    tokens = []
    for part in parts:
        if isinstance(part, int):
            tokens.append(part)
            continue
        pieces = [part] if isinstance(part, bytes) else map(str.encode, _SPLIT.findall(part))
        tokens.extend(map(VOCABULARY.id_of, pieces))
    return tokens


def spelled(entries, *, with_special=False):
    data = (VOCABULARY.literal(e.id) for e in entries if with_special or not VOCABULARY.is_special(e.id))
    return b"".join(data).decode(errors="replace")


@cache
def published_format(name):
    source, ends = archive.template(name), tokens_of(*map(str.encode, ["<|call|>", *_TURN_ENDS]))
    template = ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"})
    return asyncio.run(probe_format(template, Evidence(source=source, vocabulary=VOCABULARY, end_tokens=ends)))


@cache
def _without_template():
    return asyncio.run(probe_format(None, Evidence(source="", vocabulary=Vocabulary([b"a"], ()), end_tokens=())))


class _Scripted(Driver):
    encode = encode_chat = split = score = next_best = score_branches = None

    def __init__(self, chunks):
        self._chunks = chunks

    async def generate(self, *_):
        for chunk in self._chunks:
            yield chunk

    chat = generate


@dataclass
class Reply:
    chunks: list
    is_flagged: bool

    @property
    def entries(self):
        return [entry for chunk in self.chunks for entry in chunk.entries]

    def field(self, name):
        messages = (chunk.message if chunk.message is not None else {"content": chunk.text} for chunk in self.chunks)
        return "".join(message.get(name) or "" for message in messages)

    @property
    def calls(self):
        return [call for chunk in self.chunks for call in (chunk.message or {}).get("tool_calls") or ()]

    def spelled(self, kind: Kind):
        return spelled([e for chunk in self.chunks if chunk.kind is kind for e in chunk.entries], with_special=True)


def whole(tokens, message=None, **fields):
    return streamed([tokens], [message], **fields)


def streamed(groups, deltas=None, **fields):
    """The chunks of a reply, which has ended by itself if its last token is `END`."""
    count, chunks = 0, []
    for tokens, delta in zip(groups, deltas or [None] * len(groups), strict=True):
        chunks.append(Chunk([Entry(token, -1.0 - count - at) for at, token in enumerate(tokens)], message=delta))
        count += len(tokens)
    has_ended = groups[-1][-1:] == tokens_of(END)
    chunks[-1] = replace(chunks[-1], **{"finish": "stop" if has_ended else "length", "end_token": has_ended} | fields)
    return chunks


def follow(chunks, template=None, *, prompt="", style=None, route=None, in_slices=False, **fields):
    """On the chat route if the chunks have messages. `route` has facts about that, and `style` options of the other."""
    found = published_format(template) if template else None
    request = ChatRequest.from_json({"messages": [{"role": "user", "content": "Hi"}], "logprobs": True} | fields)
    has_messages, prompt = chunks[0].message is not None, Prompt.from_ids(tokens_of(prompt), VOCABULARY)
    own = MessageStyle(format=found.format, **style or {}) if found else None
    profile = Profile(
        backend="scripted",
        version=None,
        context_length=10**6,
        logprobs=Logprobs(views=(View(),), max_alternatives=20),
        scoring=None,
        sampler=Sampler(chat_defaults=NEUTRAL_SAMPLING),
        routes=Routes(
            streams_entries=True,
            chat=replace(_CHAT_ROUTE, **route or {}) if has_messages else None,
            plain_chat=None if has_messages else PlainChat(fields=None, style=own, binds_replies=True),
        ),
        format=(found or _without_template()).with_guesses,
    )
    model = Model(
        driver=_Scripted(chunks),
        profile=profile,
        vocabulary=VOCABULARY,
        tokenizer_info={},
        end_tokens=frozenset(tokens_of(END)),
        origin=None,
    )
    chunks[0].prompt_ids, caller, plan = prompt.ids, Caller(), make_plan(request, {}, profile, Policy())
    prompts, watch = [] if has_messages else [prompt], AsyncMock()  # a scripted server never changes
    prepared = pipeline.Prepared(
        request, plan, model, caller, prompts, None, False, watch, AsyncMock(return_value=False)
    )

    async def read():
        return [chunk async for chunk in pipeline.choices(prepared, in_slices=in_slices)[0]]

    return Reply(asyncio.run(read()), caller.inexact == ["C7"])
