"""A server's message against its tokens: the same and sliced, or else flagged with every entry (C3, C7)."""

import json
from dataclasses import dataclass, field

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from logparity_contract.entries import Kind
from logparity_contract.errors import UpstreamFault
from tests.support.scripted import END, PADDING, follow, spelled, streamed, tokens_of, whole

QWEN, CHANNELS, GEMMA = "Qwen-Qwen3-0.6B", "openai-gpt-oss-120b", "google-gemma-4-31B-it"
_PARAMETERS = {"type": "object", "properties": {"to": {"type": "string"}, "n": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": _PARAMETERS}} for name in ("pay", "delete")]
ARGUMENTS = '{"to": "Ann", "n": 12}'
TAGGED = '<tool_call>\n{"name": "pay", "arguments": ' + ARGUMENTS + "}\n</tool_call>"
THOUGHT = "<|channel|>analysis<|message|>Hm, so.<|end|><|start|>assistant"
FINAL = THOUGHT + "<|channel|>final<|message|>"


def call(name="pay", arguments=ARGUMENTS):
    return {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass(frozen=True)
class Sample:
    template: str | None
    text: str
    reasoning: str = ""
    content: str = ""
    calls: str = ""  # their text
    prompt: str = ""
    fields: dict = field(default_factory=dict)

    def message(self):
        calls = [call()] * (self.calls.count("Ann"))
        return {"reasoning": self.reasoning or None, "content": self.content or None, "tool_calls": calls}

    def follow(self, chunks, **fields):
        tools = {"tools": TOOLS} if self.calls else {}
        return follow(chunks, self.template, prompt=self.prompt, **tools | self.fields | fields)


def calling(template, text, before="", **parts):
    return Sample(template, before + text, calls=text, **parts)


_XML = "<tool_call>\n<function=pay>\n<parameter=to>\nAnn\n</parameter>\n<parameter=n>\n12\n</parameter>\n</function>\n"
_KEYS = "<tool_call>pay<arg_key>to</arg_key><arg_value>Ann</arg_value><arg_key>n</arg_key><arg_value>12</arg_value>"
_SECTION = "<｜tool▁calls▁begin｜>%s<｜tool▁calls▁end｜>"
_NUMBERED = "<|tool_call_begin|>functions.pay:%d<|tool_call_argument_begin|>" + ARGUMENTS + "<|tool_call_end|>"
SAMPLES = {
    "plain": Sample(None, "It is not safe.\n", content="It is not safe.\n"),
    "thought": Sample(QWEN, "<think>\nHm, so.\n</think>\n\nIt is.", "Hm, so.", "It is."),
    "white space left in": Sample(QWEN, "<think>\nHm.\n</think>\n\nIt is.", "\nHm.\n", "\n\nIt is."),
    "no parser": Sample(QWEN, "<think>\nHm.\n</think>\n\nIt is.", content="<think>\nHm.\n</think>\n\nIt is."),
    "opened by the prompt": Sample("Qwen3.5-4B", "Hm.\n</think>\n\na", "Hm.", "a", prompt="assistant\n<think>\n"),
    "opened, no parser": Sample("Qwen3.5-4B", "Hm.</think>a", content="Hm.</think>a", prompt="assistant\n<think>\n"),
    "a later delimiter": Sample(QWEN, "<think>a</think>b <think>c", "a", "b <think>c"),
    "header": Sample(CHANNELS, FINAL + "a", "Hm, so.", "a"),
    "header's words": Sample(CHANNELS, FINAL + "final", "Hm, so.", "final"),
    "header, no parser": Sample(CHANNELS, FINAL + "a", content="analysisHm, so.assistantfinala"),
    "channel": Sample(GEMMA, "<|channel>thought\nthought it<channel|>t", "thought it", "t"),
    "fence": Sample(
        None, '```json\n{"a": 1}\n```', content='{"a": 1}', fields={"response_format": {"type": "json_object"}}
    ),
    "tagged call": calling(QWEN, TAGGED, "<think>a</think>\n\nSo.\n", reasoning="a", content="So."),
    "tagged calls": calling(QWEN, TAGGED * 2),
    "call as content": Sample(QWEN, TAGGED, content=TAGGED, fields={"tools": TOOLS}),
    "parameters": calling("Qwen3.5-4B", _XML + "</tool_call>"),
    "keys": calling("GLM-4.7-Flash", _KEYS + "</tool_call>"),
    "quoted": calling(GEMMA, '<|tool_call>call:pay{to:<|"|>Ann<|"|>,n:12}<tool_call|>'),
    "bare": calling("meta-llama-Llama-3.1-8B-Instruct", '{"name": "pay", "parameters": ' + ARGUMENTS + "}"),
    "marked": calling("mistralai-Ministral-3-14B-Reasoning-2512", f"[TOOL_CALLS]pay[ARGS]{ARGUMENTS}" * 2),
    "addressed": calling(
        CHANNELS,
        f"<|start|>assistant<|channel|>commentary to=functions.pay <|constrain|>json<|message|>{ARGUMENTS}",
        THOUGHT + "<|channel|>commentary<|message|>So.<|end|>",
        reasoning="Hm, so.",
        content="So.",
    ),
    "section": calling(
        "deepseek-ai-DeepSeek-V3.1",
        _SECTION % (f"<｜tool▁call▁begin｜>pay<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>" * 2),
    ),
    "numbered": calling(
        "moonshotai-Kimi-K2", f"<|tool_calls_section_begin|>{_NUMBERED % 7}{_NUMBERED % 8}<|tool_calls_section_end|>"
    ),
    "forced list": calling(
        QWEN, '[{"name": "pay", "parameters": ' + ARGUMENTS + "}]", fields={"tool_choice": "required"}
    ),
    "forced by name": calling(
        QWEN, ARGUMENTS, fields={"tool_choice": {"type": "function", "function": {"name": "pay"}}}
    ),
}
samples = st.sampled_from(list(SAMPLES.values()))


def as_stream(data, tokens, message):
    """The message and the tokens, each in a rhythm of its own."""
    deltas = [{name: letter} for name in ("reasoning", "content") for letter in message.get(name) or ""]
    for index, made in enumerate(message.get("tool_calls") or ()):
        deltas += [
            {"tool_calls": [{"index": index, "function": {name: text}}]} for name, text in made["function"].items()
        ]
    count = len(deltas) + 1
    places = sorted(data.draw(st.lists(st.integers(0, count - 1), min_size=len(tokens) - 1, max_size=len(tokens) - 1)))
    groups = [[] for _ in range(count)]
    for token, place in zip(tokens, [*places, count - 1], strict=True):
        groups[place].append(token)
    return streamed(groups, [*deltas, {}])


def assert_sliced(reply, sample, tokens):
    assert not reply.is_flagged
    assert [entry.id for entry in reply.entries] == tokens[:-1]
    assert (reply.field("reasoning"), reply.field("content")) == (sample.reasoning, sample.content)
    assert (reply.spelled(Kind.REASONING), reply.spelled(Kind.CALL)) == (sample.reasoning, sample.calls)
    for chunk in reply.chunks:
        assert not chunk.text or chunk.text in (spelled(chunk.entries), spelled(chunk.entries, with_special=True))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_message_that_the_tokens_spell_is_unchanged_and_sliced(name):
    sample = SAMPLES[name]
    tokens = tokens_of(sample.text, END)
    reply = sample.follow(whole(tokens, sample.message()))
    assert ([chunk.message for chunk in reply.chunks], reply.is_flagged) == ([sample.message()], False)
    assert_sliced(sample.follow(whole(tokens, sample.message()), in_slices=True), sample, tokens)


@settings(max_examples=300)
@given(samples, st.data())
def test_a_stream_is_sliced_as_the_whole_is(sample, data):
    tokens = tokens_of(sample.text, END)
    assert_sliced(sample.follow(as_stream(data, tokens, sample.message()), stream=True), sample, tokens)


def _is_the_same_json(one, other):
    try:
        return json.loads(one) == json.loads(other)
    except ValueError:
        return False


@settings(max_examples=800)
@given(samples, st.sampled_from(["x", "1", " ", "\n", "<", '"', "é", "\ufffd"]), st.booleans(), st.data())
def test_a_message_with_one_character_changed_never_goes_out_as_right(sample, letter, stream, data):
    message = json.loads(json.dumps(sample.message()))
    places = [(message, name) for name in ("reasoning", "content") if message[name]]
    places += [(made["function"], name) for made in message["tool_calls"] for name in ("name", "arguments")]
    holder, name = data.draw(st.sampled_from(places))
    text, at = holder[name], data.draw(st.integers(0, len(holder[name]) - 1))
    change = data.draw(st.sampled_from(["replaced", "added", "lost"]))
    holder[name] = text[:at] + ("" if change == "lost" else letter) + text[at + (change != "added") :]
    # These are the same message, by C7.
    assume(holder[name] != text and not (name == "arguments" and _is_the_same_json(text, holder[name])))
    assume(change == "replaced" or holder[name].strip() != text.strip())

    tokens = tokens_of(sample.text, END)
    try:
        reply = sample.follow(as_stream(data, tokens, message) if stream else whole(tokens, message), stream=stream)
    except UpstreamFault:
        assert sample is SAMPLES["plain"]
        return
    assert reply.is_flagged
    assert [entry.id for entry in reply.entries] == tokens[:-1]
    assert (reply.field("reasoning"), reply.field("content")) == (message["reasoning"] or "", message["content"] or "")


@pytest.mark.parametrize(
    ("template", "text", "message"),
    [
        (None, "It is not safe.", {"content": "It is safe."}),
        (QWEN, "Go on. But do not pay.", {"content": "Go on."}),
        (QWEN, TAGGED, {"tool_calls": [call("delete")]}),
        (QWEN, TAGGED, {"tool_calls": [call(arguments='{"to": "Ann", "n": 12.5}')]}),
        (QWEN, TAGGED.replace("12", "1"), {"tool_calls": [call(arguments='{"to": "Ann", "n": true}')]}),
        (QWEN, TAGGED * 2, {"tool_calls": [call()]}),
        (QWEN, TAGGED, {"content": ""}),
        (QWEN, "Yes.", {"content": "Yes.", "tool_calls": [call()]}),
        (QWEN, "<think>no</think>yes", {"content": "noyes"}),
        (QWEN, "Yes<think>a</think>", {"reasoning": "a", "content": ""}),
        (QWEN, "<muse>a</muse>b<use pay>", {"reasoning": "a", "content": "b", "tool_calls": [call()]}),
    ],
)
@pytest.mark.parametrize("in_slices", [False, True])
def test_any_other_message_is_the_servers_beside_every_entry(template, text, message, in_slices):
    tokens, fields = tokens_of(text, END), {"tools": TOOLS} if template else {}
    reply = follow(whole(tokens, dict(message)), template, in_slices=in_slices, **fields)
    assert (reply.is_flagged, [entry.id for entry in reply.entries]) == (True, tokens[:-1])
    assert [reply.field("reasoning"), reply.field("content"), reply.calls] == [
        message.get(name, empty) for name, empty in (("reasoning", ""), ("content", ""), ("tool_calls", []))
    ]


@pytest.mark.parametrize("content", ["No.", "Yes it is. Really"])
def test_a_plain_message_with_text_that_no_token_spells_is_an_error(content):
    with pytest.raises(UpstreamFault, match="clause C2"):
        follow(whole(tokens_of("Yes it is.", END), {"content": content}))


@pytest.mark.parametrize(
    ("template", "parts", "given", "content"),
    [
        (None, ["Yes", b"\xf0\x9f"], "Yes", "Yes\ufffd"),
        (None, ["Yes", b" \xf0\x9f"], "Yes", "Yes \ufffd"),
        (None, ["Yes", b"\xf0", b"\x9f", " it"], "Yes\ufffd\ufffd it", "Yes\ufffd it"),
        (CHANNELS, [FINAL + "Here: ", b"\xf0\x9f"], "Here:", "Here: \ufffd"),
        (CHANNELS, [FINAL, b"\xf0\x9f"], None, "\ufffd"),
    ],
)
def test_bytes_that_are_not_utf8_are_written_as_the_entries_spell_them(template, parts, given, content):
    thought = {"reasoning": "Hm, so."} if template else {}
    reply = follow(whole(tokens_of(*parts), thought | {"content": given}), template)
    assert ([chunk.message for chunk in reply.chunks], reply.is_flagged) == ([thought | {"content": content}], False)


@pytest.mark.parametrize("name", ["thought", "header", "channel", "tagged call", "addressed", "section"])
def test_nothing_is_added_to_a_reply_that_is_cut_in_a_delimiter_or_a_call(name):
    sample = SAMPLES[name]
    tokens = tokens_of(sample.text)
    kinds = [
        c.kind for c in sample.follow(whole([*tokens, 0], sample.message()), in_slices=True).chunks for _ in c.entries
    ]
    for count in range(1, len(tokens)):
        texts = {kind: [t for t, own in zip(tokens[:count], kinds, strict=False) if own is kind] for kind in Kind}
        message = {
            field: spelled(whole(texts[kind])[0].entries) if texts[kind] else None
            for field, kind in (("reasoning", Kind.REASONING), ("content", Kind.CONTENT))
        }
        reply = sample.follow(whole(tokens[:count], dict(message)))
        assert (reply.chunks[0].message, reply.is_flagged, len(reply.entries)) == (message, False, count)


def test_a_call_that_was_cut_and_is_given_as_one_is_flagged():
    cut = whole(tokens_of(TAGGED.partition("Ann")[0]), {"tool_calls": [call(arguments='{"to": ""}')]})
    assert follow(cut, QWEN, tools=TOOLS).is_flagged


@pytest.mark.parametrize("content", ["It is", "It is Paris", "It is "])
def test_a_parser_may_leave_a_stop_string_in(content):
    stop, tokens = "Paris" if content == "It is " else " Paris", tokens_of(FINAL + "It is Paris")
    chunks = whole(tokens, {"reasoning": "Hm, so.", "content": content}, finish="stop")
    reply = follow(chunks, CHANNELS, stop=stop, in_slices=True)
    assert (reply.field("content"), reply.is_flagged, len(reply.entries)) == (content, False, len(tokens))


@pytest.mark.parametrize("content", ["A ", "A 🐙"])
@pytest.mark.parametrize("parts", [(b" \xf0\x9f", b"\x90", b"\x99"), (b" ", b"\xf0\x9f", b"\x90\x99")])
@pytest.mark.parametrize("header", [FINAL, ""])
def test_a_stop_strings_character_may_be_in_several_tokens(header, parts, content):
    tokens, thought = tokens_of(header + "A", *parts), {"reasoning": "Hm, so."} if header else {}
    chunks = whole(tokens, thought | {"content": content}, finish="stop")
    reply = follow(chunks, CHANNELS if header else None, stop="🐙", in_slices=True)
    listed = tokens if header or "🐙" in content else tokens[:2]
    assert (reply.field("content"), reply.is_flagged) == (content, False)
    assert [entry.id for entry in reply.entries] == listed
    of_content = [entry.id for chunk in reply.chunks if chunk.kind is Kind.CONTENT for entry in chunk.entries]
    assert of_content == (tokens[-4:] if "🐙" in content else tokens[-4:-2])


def test_in_a_plain_reply_a_stop_strings_tokens_have_no_entry():
    reply = follow(whole(tokens_of("It is Paris"), {"content": "It"}, finish="stop"), stop=" is Par")
    assert (spelled(reply.entries), reply.is_flagged) == ("It", False)


@pytest.mark.parametrize(
    ("text", "message", "stop", "kept"),
    [
        ("Yes it is.", {"content": "Yes it is."}, " is", ("", "Yes it", 0)),
        ("<think>a b</think>c", {"reasoning": "a b", "content": "c"}, "b", ("a ", "", 0)),
        ("So." + TAGGED, {"content": "So.", "tool_calls": [call()]}, "Ann", ("", "So.", 0)),
        (TAGGED + " Done.", {"content": " Done.", "tool_calls": [call()]}, "Done", ("", " ", 1)),
        ("<muse>a b</muse>c", {"reasoning": "a b", "content": "c"}, "b", ("", "<muse>a ", 0)),
    ],
)
def test_the_message_ends_at_a_stop_that_the_server_was_not_told_of(text, message, stop, kept):
    chunks = whole(tokens_of(text, END), message)
    reply = follow(chunks, QWEN, tools=TOOLS, stop=stop, route={"keeps_stop_entries": False})
    assert (reply.field("reasoning"), reply.field("content"), len(reply.calls)) == kept
    assert (reply.chunks[-1].finish, reply.is_flagged) == ("stop", "<muse>" in text)


def test_a_delta_that_is_just_the_stop_string_is_left_out():
    chunks = streamed(
        [tokens_of("Yes"), tokens_of(" it"), tokens_of(END)], [{"content": "Yes"}, {"content": " it"}, {}]
    )
    reply = follow(chunks, QWEN, stop=" it", stream=True, route={"stops_mislead_parser": True})
    assert (reply.field("content"), reply.is_flagged) == ("Yes", False)


def test_an_end_token_that_comes_first_in_an_open_thought_has_no_entry():
    reply = follow(whole(tokens_of(END), {"content": None}), "Qwen3.5-4B", prompt="assistant\n<think>\n")
    assert (reply.entries, reply.is_flagged) == ([], False)


def test_a_stop_token_ends_the_message_and_has_no_entry():
    chunks = whole(tokens_of("Yes it is"), {"content": "Yes it is"})
    reply = follow(chunks, stop_token_ids=tokens_of(" it"))
    assert (reply.field("content"), reply.chunks[-1].finish, len(reply.entries)) == ("Yes", "stop", 1)


@pytest.mark.parametrize(("written", "is_flagged"), [("Yes it", False), ("Yes<pad> it", False), ("Yes! it", True)])
def test_a_special_token_may_be_written_out_and_padding_has_no_text(written, is_flagged):
    reply = follow(whole(tokens_of("Yes", PADDING, "<pad> it"), {"content": written}))
    assert (reply.field("content"), reply.is_flagged, len(reply.entries)) == (written, is_flagged, 4)


def test_a_delta_waits_for_its_entries_and_no_longer():
    groups = [tokens_of("Yes"), tokens_of(" it"), tokens_of(" is"), tokens_of(END)]
    reply = follow(streamed(groups, [{"content": "Yes it"}, {}, {"content": " is"}, {}]), stream=True)
    assert [(spelled(chunk.entries), chunk.text) for chunk in reply.chunks] == [
        (t, t) for t in ("Yes", " it", " is", "")
    ]


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (CHANNELS, '<|channel|>commentary to=functions.pay<|message|>{"to": "A'),
        ("meta-llama-Llama-3.1-8B-Instruct", '<|python_tag|>{"name": "pay", "arguments": {"to": "A'),
    ],
)
def test_a_special_token_that_is_dropped_from_an_unparsed_call_is_not_content(template, written):
    tokens = tokens_of(written)
    content = spelled(whole(tokens)[0].entries)
    reply = follow(whole(tokens, {"content": content}), template, tools=TOOLS, in_slices=True)
    assert (reply.spelled(Kind.CONTENT), reply.field("content"), reply.is_flagged) == (content, content, False)
    assert len(reply.entries) == len(tokens)
