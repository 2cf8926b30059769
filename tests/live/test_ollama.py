"""Replies in which llama-server, under Ollama, hides or misspells a token. Ollama's other runners are the control."""

import pytest

from tests.live.verifying import refused_clause
from tests.support.choices import assert_right
from tests.support.judge import violations
from tests.support.serving import client_for
from tests.support.wire import CHAT, LEGACY, reply_of

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
AFTER_A_TURN = "<|im_start|>user\nHello<|im_end|>\n"  # what follows is <|im_start|>
both_forms = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])


@pytest.fixture
def ask(target, proxy, oracle):
    """Gives the choice of a reply that is right, or the clause of a refusal."""
    if not target.name.startswith("ollama"):
        pytest.skip("only for Ollama")

    def send(**fields):
        request = {"model": oracle.name, "temperature": 0} | fields
        response = proxy.post(CHAT if "messages" in request else LEGACY, json=request)
        if (clause := refused_clause(request, response)) is not None:
            return clause
        if "logprobs" in request:
            assert violations(oracle, request, response.text, target.tolerance) == {}
        return reply_of(request, response.text)["choices"][0]

    return send


@both_forms
def test_the_end_token_is_named_among_the_alternatives(ask, stream):
    asked = {"messages": FRANCE, "logprobs": True, "top_logprobs": 3, "stream": stream}
    begun = [*FRANCE, {"role": "assistant", "content": "The capital of France is Paris."}]
    # A ban takes the reply past its first sentence, and the sampled ones have the end token in their first list.
    banned = ask(**asked, logit_bias={"<|im_end|>": -5}, max_tokens=9)
    asked |= {"messages": begun, "continue_final_message": True, "temperature": 1, "top_k": 5, "max_tokens": 1}
    sampled = [ask(**asked, seed=seed) for seed in range(5)]
    for choices in ([banned], sampled):
        entries = [entry for choice in choices for entry in (choice["logprobs"] or {}).get("content") or ()]
        assert "<|im_end|>" in [other["token"] for entry in entries for other in entry["top_logprobs"]]


@both_forms
def test_a_token_that_may_begin_an_end_token_keeps_its_entry(ask, stream):
    prompt = "for (int i = 0; i"
    assert ask(prompt=prompt, logprobs=1, max_tokens=2, stream=stream)["logprobs"]["tokens"] == [" <", " "]
    assert ask(prompt=prompt, max_tokens=1, stream=stream)["text"] == " <"


@both_forms
@pytest.mark.parametrize("stop", ["ital of", " capital of Spain", "ital", " of", "e c", "is Paris.\n"])
def test_tokens_that_are_held_back_for_a_stop_string_keep_their_entries(ask, stop, stream):
    choice = ask(messages=FRANCE, stop=stop, logprobs=True, top_logprobs=1, max_tokens=12, stream=stream)
    assert choice["message"]["content"] == "The capital of France is Paris.".partition(stop)[0]


def test_a_space_is_told_from_a_space_with_part_of_a_character(ask, target):
    whole = ask(prompt="if a < b:\n    x = 1\nif a <", logprobs=2, max_tokens=1)
    assert list(whole["logprobs"]["top_logprobs"][0]) == [" b", " "]
    cut = ask(prompt="I love it 😀 Great 😀 Nice", logprobs=2, max_tokens=1)
    if "scorer" in target.settings:
        assert list(cut["logprobs"]["top_logprobs"][0]) == [" to", "bytes: \\xf0\\x9f"]
    else:
        assert cut == "V2"


def test_a_token_from_below_the_list_has_the_named_list(ask, oracle):
    begun = [*FRANCE, {"role": "assistant", "content": "The capital of France is Paris."}]
    asked = {"messages": begun, "continue_final_message": True, "logprobs": True, "top_logprobs": 1, "max_tokens": 1}
    drawn = [ask(**asked, temperature=100, top_k=40, seed=seed)["logprobs"]["content"] for seed in range(8)]
    twentieth = oracle.logprobs(oracle.encode_chat(asked))[-1].topk(20).values[-1]
    assert any(entry["logprob"] < twentieth - 0.1 for entries in drawn for entry in entries)


def scored(proxy, oracle, target, **request):
    """Whether the options are served, and then rightly."""
    response = proxy.post("/v1/choices", json=request)
    if is_served := refused_clause(request, response) is None:
        assert_right(oracle, request, response.json(), target.tolerance)
    return is_served


def test_an_option_is_not_scored_at_the_position_after_a_control_token(ask, target, proxy, oracle):
    assert scored(proxy, oracle, target, prompt=AFTER_A_TURN, options=["user\n"]) == ("scorer" in target.settings)
    following = int(oracle.logprobs(oracle.encode(AFTER_A_TURN + "LEGATO"))[-1].argmax())
    assert scored(proxy, oracle, target, prompt=AFTER_A_TURN, options=["LEGATO" + oracle.spell(following)])


def test_the_end_token_and_a_space_are_scored_as_options(ask, target, proxy, oracle):
    answered = oracle.render({"messages": FRANCE}) + "The capital of France is Paris."
    assert scored(proxy, oracle, target, prompt=answered, options=["<|im_end|>", " It"])
    assert scored(proxy, oracle, target, prompt="The year was", options=[" 1", " the"])


def test_a_generated_control_token_is_listed_or_the_reply_refused(ask, target):
    choice = ask(prompt=AFTER_A_TURN, logprobs=0, max_tokens=3)
    if target.name.startswith("ollama-0.33"):
        assert choice == "T1"
    else:
        assert choice["logprobs"]["tokens"][0] == "<|im_start|>"


def test_no_request_of_ours_loads_the_model_anew(ask, target, upstream):
    if not target.name.startswith("ollama-0.33"):
        pytest.skip("only the stand-in counts loads")
    ask(messages=FRANCE, logprobs=True, max_tokens=1)
    ask(messages=FRANCE, max_tokens=1, think=False)  # by the chat route
    with client_for(upstream) as server:
        assert server.get("/stand-in/loads").json() == 1
