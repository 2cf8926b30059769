"""Finding a model's format, reading replies in it, and the grammars for it. No model runs here."""

import asyncio
import json
import random
from functools import cache

import jsonschema
import pytest

from logparity_adapters.local import chat
from logparity_adapters.local.outline import outline_of
from logparity_adapters.local.rules import source_for
from logparity_adapters.tokenizing.codecs import JsonCodec
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract.entries import Chunk
from logparity_contract.errors import InvalidRequest, UpstreamFault
from logparity_contract.profile import Demand
from logparity_contract.requests import begun_text, functions_of
from logparity_engine.grammar import Grammars
from logparity_proxy.generation.messages import MessageWriter
from logparity_proxy.reading.spans import Reader, Speller
from tests.support.formats import DECLARED, END, TEMPLATES, tokenizer_with

pytestmark = pytest.mark.model
TRIP = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "7"]}, "stay": {"$ref": "#/$defs/stay"}},
    "required": ["city", "stay"],
    "additionalProperties": False,
    "$defs": {"stay": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": TRIP}} for name in ("go", "go_on")]
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
ARGUMENTS = {"city": "7", "stay": [True]}
CALL = '<tool_call>\n{"name": "go", "arguments": %s}\n</tool_call>'
GOOD, BAD = CALL % json.dumps(ARGUMENTS), CALL % '{"city": "Rome"}'
USER = {"role": "user", "content": "Is <think> a tag?"}
KNOWN = [name for name in TEMPLATES if name != "no tools" and not name.startswith("unknown")]


def format_for(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}


class Model:
    def __init__(self, template, **config):
        self.loaded = tokenizer_with(template, **config)
        own = Tokenizer(JsonCodec(self.loaded.backend_tokenizer.to_str()), {"chat_template": template}, "test")
        self.vocabulary, self.end = own.vocabulary, self.loaded.eos_token_id
        self.format = chat.read_format(self.loaded, own, [self.end])
        self.plain_chat = chat.describe(self.format, "test", own.vocabulary)
        self.grammars = Grammars(own.vocabulary, [self.end], self.plain_chat.style.special_tokens)

    def outline(self, fields):
        fields = {"messages": [USER]} | fields
        return outline_of(fields, self.format.renderer.render(fields), self.format)

    def read(self, text, **fields):
        """The thought, the content and the calls, which must not depend on how the text is cut."""
        messages = []
        for size in (len(text) or 1, 1, 3):
            parts = [Chunk(message={"content": text[at : at + size]}) for at in range(0, len(text) + 1, size)]
            parts[-1].finish = "length"
            message = asyncio.run(self._write(parts, {"messages": [USER]} | fields))
            calls = [tuple(call["function"].values()) for call in message.get("tool_calls", ())]
            messages.append((message.get("reasoning_content", ""), message.get("content", ""), calls))
        assert messages == messages[:1] * 3
        return messages[0]

    async def _write(self, chunks, fields):
        style, calls = self.plain_chat.style, self.outline(fields).calls
        start = style.format.start(self.format.renderer.render(fields), begun_text(fields))
        reader = Reader(
            Speller(self.vocabulary),
            [*style.format.regions, *([calls.region] if calls else [])],
            start,
            functions_of(fields),
        )
        writer = MessageWriter(style, reader, fields, None, None, streams=False, again=None)
        return [await writer.advance(chunk) for chunk in chunks][-1].message

    def grammar(self, **fields):
        return asyncio.run(self.grammars.compile(source_for(self.outline(fields))))

    def allowed(self, grammar):
        words = grammar.allowed().tolist()
        return [token for token in range(self.vocabulary.size) if words[token // 32] >> token % 32 & 1]

    def allows(self, text, **fields):
        """Whether it may be a whole reply, with its marks as tokens and spelled out alike."""
        verdicts = set()
        for tokens in (self.loaded.encode(text), [self.vocabulary.find(bytes([byte])) for byte in text.encode()]):
            grammar = self.grammar(**fields).start()
            verdicts.add(all(t in self.allowed(grammar) and not grammar.accept(t) for t in [*tokens, self.end]))
        (verdict,) = verdicts
        return verdict

    def written(self, **reply):
        """The reply as transformers renders it."""
        text = self.loaded.apply_chat_template([{"role": "assistant", "content": ""} | reply], tokenize=False)
        return text.removeprefix("assistant: ").removesuffix(END)


@cache
def model(name="tagged"):
    return Model(TEMPLATES[name])


def calls_in(message):
    return [(name, json.loads(arguments)) for name, arguments in message[2]]


@pytest.mark.parametrize("name", KNOWN)
def test_a_call_is_read_as_the_template_writes_it(name):
    arguments = json.dumps(ARGUMENTS) if "strings" in name else ARGUMENTS
    text = model(name).written(tool_calls=[{"function": {"name": "go", "arguments": arguments}}])
    text = f"</think>{text}" if "opens" in name else text
    message = model(name).read(text, tools=TOOLS)
    assert (message[:2], calls_in(message)) == (("", ""), [("go", ARGUMENTS)])

    for end in range(len("</think>"), text.index("true") + len("true")):
        _, content, calls = model(name).read(text[:end], tools=TOOLS)
        assert (content, calls) == (text[:end].removeprefix("</think>"), [])


@pytest.mark.parametrize(
    ("text", "thought", "content"),
    [
        ("<think>\nHm,\n\nso.\n</think>\n\nYes. \n", "Hm,\n\nso.", "Yes. \n"),
        (" \n<think>Hm</thi", "Hm</thi", ""),
        ("<think>\n\n</think>\n\n", "", ""),
        (" Yes <think>a</think> b", "", " Yes <think>a</think> b"),
        ('<think>a</think>{"b": "<think>c</think>"}', "a", '{"b": "<think>c</think>"}'),
        (f"<think>{GOOD}</think>a", GOOD, "a"),
        ("<thi", "", "<thi"),
        ("", "", ""),
    ],
)
@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}], ids=["no tools", "tools"])
def test_a_thought_opens_a_reply(text, thought, content, fields):
    assert model().read(text, **fields) == (thought, content, [])


@pytest.mark.parametrize(
    ("name", "begun", "read"),
    [
        ("tagged", None, ("", " a</think>b")),
        ("tagged, opens its thought", None, ("a", "b")),
        ("tagged", "<think>So", (" a", "b")),
        ("tagged", "<think>So</think>Yes", ("", " a</think>b")),
        ("tagged", "Yes", ("", " a</think>b")),
    ],
)
def test_only_the_assistants_turn_can_open_a_thought(name, begun, read):
    fields = {}
    if begun is not None:
        fields = {"messages": [USER, {"role": "assistant", "content": begun}], "continue_final_message": True}
    assert model(name).read(" a</think>b", **fields) == (*read, [])


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        (f"I look.\n{GOOD}\n{GOOD}\n", "I look.", 2),
        (f"{GOOD} Done.", " Done.", 1),
        (f"{GOOD}\n{GOOD[:30]}", f"\n{GOOD[:30]}", 1),
        (f"{CALL % '{oops'}{GOOD}", CALL % "{oops", 1),
        *((f"So {CALL % given}", f"So {CALL % given}", 0) for given in ("[1]", '{"a": NaN}', "[" * 5000)),
    ],
    ids=range(7),
)
def test_what_is_no_call_is_content(text, content, count):
    message = model().read(text, tools=TOOLS)
    assert (message[1], calls_in(message)) == (content, [("go", ARGUMENTS)] * count)
    assert model().read(text, tools=TOOLS, tool_choice="none") == ("", text, [])


@pytest.mark.parametrize("given", ['{"a":1.00000000000000000001,"b":1e999}', r'{"a": "</tool_call> \ud83e"}', "{}"])
def test_arguments_stay_as_they_were_written(given):
    assert model().read(CALL % given, tools=TOOLS) == ("", "", [("go", given)])


@pytest.mark.parametrize("rest", ["", "<parameter=stay>\n[]\n</parameter>\n"])
def test_an_argument_that_is_not_closed_is_never_lost(rest):
    text = f"<tool_call>\n<function=go>\n<parameter=city>\nParis\n{rest}</function>\n</tool_call>"
    assert model("parameters").read(text, tools=TOOLS) == ("", text, [])


@pytest.mark.parametrize(
    ("name", "demands"),
    [
        ("tagged", []),
        ("marked", []),
        ("bare", [Demand.CALLS_OR_SCHEMA]),
        ("parameters", [Demand.BOUND_FREE_CALLS, Demand.CALLS_OR_SCHEMA]),
        ("no tools", [Demand.FREE_CALLS]),
        ("unknown calls", [Demand.FREE_CALLS, Demand.FORCED_CALLS]),
        ("unknown thoughts", []),
        ("unknown thoughts, never opened", [Demand.FREE_CALLS, Demand.FORCED_CALLS, Demand.SCHEMA]),
    ],
)
def test_what_a_format_cannot_give(name, demands):
    assert list(model(name).plain_chat.obstacles) == demands


def test_a_declared_format_counts_only_where_it_reads_the_template():
    declared = Model(TEMPLATES["unknown calls"], response_template=DECLARED)
    assert declared.plain_chat.obstacles == {}
    assert declared.read("<muse>a</muse>b<use go>{}</use>", tools=TOOLS) == ("a", "b", [("go", "{}")])
    with pytest.raises(UpstreamFault, match="cannot read"):
        declared.read('<use go>{"a": "</use>"}</use>', tools=TOOLS, tool_choice="required")
    wrong = Model(TEMPLATES["tagged"], response_template=DECLARED)
    assert calls_in(wrong.read(f"<think>a</think>{GOOD}", tools=TOOLS)) == [("go", ARGUMENTS)]


def test_tools_take_their_own_template():
    own = Model({"default": TEMPLATES["no tools"], "tool_use": TEMPLATES["tagged, takes strings"]})
    fields = {"messages": [USER], "tools": TOOLS}
    truth = own.loaded.apply_chat_template([USER], tools=TOOLS, add_generation_prompt=True, tokenize=False)
    assert (own.format.renderer.render(fields), own.plain_chat.obstacles) == (truth, {})


def test_a_template_that_trips_over_a_tool_refuses_the_request():
    own = Model("{{ tools[0].function.parameters.properties | dictsort if tools }}")
    tool = {"type": "function", "function": {"name": "go", "parameters": {"properties": 5}}}
    with pytest.raises(InvalidRequest, match="chat template refused"):
        own.outline({"tools": [tool]})


REQUIRED = {"tools": TOOLS, "tool_choice": "required"}
NAMED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "go_on"}}}
SINGLE = {"tools": TOOLS, "parallel_tool_calls": False}
TEXT = {"response_format": format_for({"type": "string"})}


@pytest.mark.parametrize(
    ("fields", "allowed", "barred"),
    [
        (REQUIRED, [GOOD, f"<think>a</think>\n\n{GOOD}\n{GOOD}"], ["", "a", BAD, f"a{GOOD}", f"<think>{GOOD}"]),
        (NAMED, [GOOD.replace("go", "go_on")], [GOOD, f"{GOOD}\n{GOOD}".replace("go", "go_on")]),
        (SINGLE, ["", "a", f"a\n{BAD}"], [f"{GOOD}\n{GOOD}", GOOD.replace("go", "stop")]),
        (
            {"tools": STRICT},
            ["a", "<think>a</think>", f"<think>{BAD}</think>a {GOOD}\n{GOOD}"],
            [BAD, f"<think>a</think>a{BAD}", f"{GOOD}\n{BAD}"],
        ),
        (TEXT, ['"a"', '<think>\n{\n</think>\n\n"</think>"'], ["<think>a</think>b", '<think>a</think>b</think>"c"']),
        (TEXT | {"reasoning_effort": "none"}, ['"a"'], ['<think>a</think>"b"']),
        (TEXT | {"tools": STRICT}, ['"a"', '"<tool_call>"', GOOD, f"<think>a</think>\n{GOOD}"], ["a", BAD]),
    ],
)
def test_what_a_grammar_allows(fields, allowed, barred):
    assert [text for text in allowed + barred if model().allows(text, **fields)] == allowed


def test_a_mark_in_a_json_answer_opens_no_call():
    answer = json.dumps(CALL.replace("\n", "") % "{}")
    assert model().read(answer, tools=TOOLS, **TEXT) == ("", answer, [])


def test_a_special_mark_is_text_only_where_the_reply_shows_it():
    own = model("marked")
    grammar = asyncio.run(own.grammars.compile(source_for(outline_of(TEXT, "", own.format)))).start()
    grammar.accept(own.vocabulary.find(b'"'))
    assert own.vocabulary.find(b"[") in own.allowed(grammar)
    assert own.vocabulary.find(b"[ARGS]") not in own.allowed(grammar)
    assert own.allows('[THINK]a[/THINK]"b"', **TEXT)


@pytest.mark.parametrize("name", [*KNOWN, "no tools"])
def test_whatever_a_forced_reply_may_be_is_read_as_valid_calls(name):
    own, chance, counts = model(name), random.Random(0), set()
    compiled = own.grammar(**REQUIRED)
    marks = [own.vocabulary.find(mark) for mark in (b"<think>", b"</think>", b"[THINK]", b"[/THINK]")]
    for _ in range(20):
        grammar, tokens = compiled.start(), []
        while own.end not in tokens:
            allowed = own.allowed(grammar)
            tokens += chance.choices(allowed, [10 if token in marks else 1 for token in allowed])
            grammar.accept(tokens[-1])
        message = own.read(own.vocabulary.join(tokens[:-1]).decode(), **REQUIRED)
        assert message[1] == ""
        counts.add(len(message[2]))
        for function, arguments in calls_in(message):
            assert function in ("go", "go_on")
            jsonschema.validate(arguments, TRIP)
    assert min(counts) == 1
    assert (max(counts) > 1) == name.startswith(("tagged", "marked"))
