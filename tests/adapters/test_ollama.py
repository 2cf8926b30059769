"""Ollama's fields, and the reading of what it keeps of llama-server's entries."""

import asyncio
import random

import pytest

from logparity_adapters.ollama import cut_replies, parameters
from logparity_adapters.ollama.driver import OllamaDriver
from logparity_adapters.ollama.modelfile import Parameters
from logparity_adapters.ollama.naming import Namer
from logparity_adapters.ollama.native import Native
from logparity_adapters.ollama.runners import Runner
from logparity_contract.backend import Detail, Job
from logparity_contract.caller import Caller
from logparity_contract.prompt import Prompt
from logparity_contract.vocabulary import Vocabulary

PIECES = [b"<end>", b"<other end>", b"<start>", b" ", b" \xf0\x9f", b"\xf0", b"\x9f", b"\xa6", b"\x99", b"\x9f\xa6"]
PIECES += [b"<", b"<b", "\ufffd".encode(), *(bytes([letter]) for letter in b"abcdefghijklmnopqrstuvwxyz")]
CONTROL = (0, 1, 2)
VOCABULARY = Vocabulary(PIECES, CONTROL)


def entry(token, logprob=-1.0, others=(("a", -0.5),)):
    return {"token": token, "logprob": logprob, "top_logprobs": [{"token": t, "logprob": v} for t, v in others]}


def read(*listed, has_stops=False):
    picks = cut_replies.picks(listed, VOCABULARY, has_stops=has_stops)
    return picks and [(PIECES[pick.token], pick.logprob, pick.is_sure) for pick in picks]


def test_only_the_last_token_of_a_character_has_the_entrys_value():
    assert read(entry(" 🦙")) == [(b" \xf0\x9f", None, False), (b"\xa6", None, False), (b"\x99", -1.0, False)]


def test_text_that_may_have_been_held_back_is_one_token_only_if_its_list_says_so():
    assert read(entry("<b", others=[("b", -1.0)]), has_stops=True) == [(b"<b", -1.0, False)]
    assert read(entry("<b", others=[("<b", -1.0)]), has_stops=True) == [(b"<b", -1.0, True)]


def test_a_stray_byte_is_not_taken_for_the_replacement_character():
    assert read(entry("\ufffd", others=[("\ufffd", -1.0)])) is None


def test_a_drafted_token_has_no_value():
    assert read(entry("a", 0.0, others=())) == [(b"a", None, True)]


def spelled(token):
    if token in CONTROL:
        return ""
    return PIECES[token].partition(b"\xf0")[0].decode(errors="replace")


def named_by_draws(values, context, rng, noise):
    """The true order of the 20 best tokens, and what the namer makes of it, under llama.cpp's penalty and `top_k`."""

    def listing(row):
        best = sorted(range(len(row)), key=row.__getitem__, reverse=True)[:20]
        return best, [(spelled(token), row[token]) for token in best]

    async def draw(options):
        row = [value + rng.gauss(0, noise) for value in values]
        window = context[len(context) - options.get("repeat_last_n", 0) :]
        steered = [value - options.get("presence_penalty", 0) * (token in window) for token, value in enumerate(row)]
        token = sorted(range(len(row)), key=steered.__getitem__, reverse=True)[options["top_k"] - 1]
        is_silent = token in CONTROL or b"\xf0" in PIECES[token]
        return None if is_silent else entry(spelled(token), row[token], listing(row)[1])

    order, others = listing(values)
    (pick,) = cut_replies.picks([entry("a", -99.0, others)], VOCABULARY, has_stops=False)
    row = asyncio.run(Namer(pick, context, VOCABULARY, draw).name(20, [0, 2, 3], [0, 1]))
    return order, [token for token, _ in row]


@pytest.mark.parametrize(("noise", "share"), [(0, 0.5), (0.003, 0.2), (0.02, 0)])
def test_no_alternative_is_named_wrongly(noise, share):
    rng, due, named = random.Random(0), 0, 0
    for _ in range(1500):
        values = [-rng.expovariate(0.2) for _ in PIECES]
        context = rng.choices(range(len(PIECES)), k=rng.randint(1, 30))
        order, found = named_by_draws(values, context, rng, noise)
        for true, token in zip(order, found, strict=True):
            # Two that lie within the noise of each other have no true order.
            assert token in (None, true) or abs(values[token] - values[true]) < 4 * noise
        due += 0 in order and 0 in context
        named += 0 in found
    assert named > share * due


def test_a_tools_result_names_its_function():
    call = {"id": "c1", "function": {"name": "get_weather", "arguments": "{}"}}
    results = [{"role": "tool", "content": "", "tool_call_id": "c1"}, {"role": "tool", "content": "", "name": "f"}]
    sent = parameters.conversation({"messages": [{"role": "assistant", "tool_calls": [call]}, *results]})["messages"]
    assert [message["tool_name"] for message in sent[1:]] == ["get_weather", "f"]


def test_media_are_taken_in_all_the_forms_of_ollamas_own_route():
    parts = [
        {"type": "image_url", "image_url": "data:image/png;base64,AA"},
        {"type": "image_url", "image_url": {"url": "data:;base64,BB"}},
        {"type": "input_audio", "input_audio": {"data": "CC"}},
    ]
    (message,) = parameters.conversation({"messages": [{"role": "user", "content": parts}]})["messages"]
    assert message["images"] == ["AA", "BB", "CC"]


@pytest.mark.parametrize(("effort", "think"), [("none", False), ("minimal", "low"), ("high", "high"), ("xhigh", "max")])
def test_an_effort_becomes_the_nearest_that_ollama_has(effort, think):
    for fields in ({"reasoning_effort": effort}, {"reasoning": {"effort": effort}, "reasoning_effort": "medium"}):
        assert parameters.conversation({"messages": [], **fields})["think"] == think


def test_a_modelfiles_penalties_hold_in_chat_alone():
    shown = 'presence_penalty   1.5\nstop   "a\\x00\\"b"\nnum_predict   1e+06\nuse_mmap   false\ntemperature   0.6'
    stated = Parameters.read(shown, (0, 33))
    assert stated.stops == ['a\x00"b']
    chat, completions = stated.chat_defaults, stated.completion_defaults
    assert (chat["presence_penalty"], chat["max_tokens"], chat["temperature"]) == (1.5, 10**6, 1)
    assert (completions["presence_penalty"], "max_tokens" in completions) == (0, False)


def test_a_token_that_a_stop_string_cuts_is_kept_although_the_count_agrees():
    """Ollama's own runner sends the text before the stop string, with the whole token's entry."""
    a, cut = entry("a"), entry("<b")
    counts = {"done": True, "prompt_eval_count": 1, "eval_count": 2}
    stopped = [
        {"response": "a", "logprobs": [a]},
        {"response": "<", "logprobs": [cut]},
        counts | {"done_reason": "stop"},
    ]

    class Server:
        async def documents(self, *_, **__):
            for document in stopped:
                yield document

        async def post(self, *_):
            return counts | {"done_reason": "length", "response": "a<b", "logprobs": [a, cut]}

    native = Native(Server(), Runner(VOCABULARY), [])
    driver = OllamaDriver(
        tokenizer=None, native=native, context_length=9, knows_prompts=True, thinks=False, template=None
    )
    job = Job(fields={}, detail=Detail.TOKENS, alternatives=0)

    async def tokens():
        chunks = driver._tokens(Prompt([3], " "), " ", {"stop": ["b"]}, job, Caller())
        return [PIECES[given.id] async for chunk in chunks for given in chunk.entries]

    assert asyncio.run(tokens()) == [b"a", b"<b"]
