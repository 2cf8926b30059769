"""J2 and J3. Several of these are failures that users of other gateways have reported, as their names say."""

import json

import pytest

from tests.support.episodes import read_reply, trained
from tests.support.mock_vllm import true_value
from tests.support.talking_vllm import END, TEMPLATE, text_of
from tests.trajectories.agent import CALL, THOUGHT, WORD, Agent, result, user, without_thought
from tests.zoo.scripts import TOOLS

OPENING = "\n<|im_start|>assistant\n"
AFTER_A_CALL = "\n<|im_start|>user\n<tool_response>\nsunny\n</tool_response></s>" + OPENING
ASK = [user("Weather?")]


@pytest.mark.parametrize("stream", [False, True])
def test_ids_that_would_be_tokenized_otherwise_keep_their_mask(agent, stream):
    """rllm #352"""
    first = agent.turn(ASK, "Say", WORD, stream=stream)
    before = agent.prompt + agent.sampled[0]
    agent.turn([*ASK, first, user("More")], WORD, WORD, stream=stream, temperature=0.5)
    assert agent.reasons() == ["start", None]
    (sample,) = agent.read()["samples"]
    assert sample["token_ids"][: len(before)] == before
    assert text_of(sample["token_ids"][len(before) :]) == f"\n<|im_start|>user\nMore</s>{OPENING} w300 w300</s>"
    assert sample["logprobs"] == [true_value(t) * m for t, m in zip(sample["token_ids"], sample["mask"], strict=True)]
    assert sample["temperatures"] == [1] * (len(sample["mask"]) - 3) + [0.5] * 3


@pytest.mark.parametrize(
    "arguments",
    ['{"days": 2, "metric": false, "city": "Paris"}', '{"city":"Par\\u0069s","metric":false,"days":2.0,"unit":null}'],
)
def test_a_call_that_the_client_and_the_template_spell_anew(agent, arguments):
    """The README of renderers"""
    call = agent.turn(ASK, THOUGHT, CALL)
    before = agent.prompt + agent.sampled[0]
    function = {"name": "get_weather", "arguments": arguments}
    sent = {"role": "assistant", "tool_calls": [{"id": "mine", "type": "function", "function": function}]}
    assert call["reasoning"] == "Hmm."
    agent.turn([*ASK, sent, result(sent)], "Sunny.")
    assert (agent.prompt[: len(before)], text_of(agent.prompt[len(before) :])) == (before, AFTER_A_CALL)
    assert agent.reasons() == ["start", None]


def test_false_that_a_template_writes_back_as_python_does(agent, server):
    server.use_template(TEMPLATE.replace("given | tojson", "given | string"))
    call = agent.turn(ASK, CALL)
    agent.turn([*ASK, call, result(call)], "Sunny.")
    assert ("False" in text_of(agent.prompt), agent.reasons()) == (False, ["start", None])


def test_a_user_message_that_strips_earlier_thoughts_opens_a_segment(agent):
    """NeMo Gym #3198"""
    first = agent.turn(ASK, THOUGHT, "Fine.")
    messages = [*ASK, first, user("More")]
    call = agent.turn(messages, THOUGHT, CALL)
    assert "Hmm." not in text_of(agent.prompt)
    agent.turn([*messages, without_thought(call), result(call)], THOUGHT, "Sunny.")
    assert agent.reasons() == ["start", "thoughts_dropped", None]
    assert [(one["segment"], one["reason"]) for one in agent.read()["samples"]] == [
        (0, "start"),
        (1, "thoughts_dropped"),
    ]


def test_sampled_history_keeps_one_sequence_and_no_answer_twice(agent):
    """NeMo RL #2821"""
    assert agent.proxy.put(agent.root, json={"history": "sampled"}).status_code == 200
    messages = list(ASK)
    for number in range(3):
        messages += [agent.turn(messages, THOUGHT, f"Answer {number}."), user(f"Question {number}.")]
    (sample,) = agent.read()["samples"]
    turns = [f"{THOUGHT}Answer {n}.</s>\n<|im_start|>user\nQuestion {n}.</s>{OPENING}" for n in range(2)]
    assert text_of(sample["token_ids"]).endswith(f"Weather?</s>{OPENING}{''.join(turns)}{THOUGHT}Answer 2.</s>")
    assert agent.reasons() == ["start", None, None]


def test_a_broken_prefix_fails_no_request(agent):
    """NeMo RL #3063"""
    first = agent.turn(ASK, "Fine.")
    messages = [*ASK, first | {"content": "Fine!"}, user("More")]
    second = agent.turn(messages, "Good.")
    assert "Fine!" in text_of(agent.prompt)
    agent.turn([*messages, second, user("Again")], "Yes.")
    assert (agent.reasons(), agent.read()["complete"]) == (["start", "history_edited", None], True)


def test_compaction_and_side_requests_open_segments_and_the_main_line_goes_on(agent):
    first = agent.turn(ASK, "Fine.")
    agent.turn([user("Give this chat a title")], "Weather")
    second = agent.turn([*ASK, first, user("More")], "Good.")
    agent.turn([user("In short: weather."), second, user("Again")], "Yes.")
    assert agent.reasons() == ["start", "new_conversation", None, "history_edited"]


def test_an_edited_thought_is_read_as_it_was_sent(agent):
    call = agent.turn(ASK, THOUGHT, CALL)
    agent.turn([*ASK, call | {"reasoning": "Aha."}, result(call)], "Sunny.")
    assert ("Aha." in text_of(agent.prompt), agent.reasons()) == (True, ["start", "history_edited"])


def test_other_tools_open_a_segment(agent):
    first = agent.turn(ASK, "Fine.")
    agent.turn([*ASK, first, user("More")], "Good.", tools=json.loads(json.dumps(TOOLS).replace("now", "today")))
    assert ("today" in text_of(agent.prompt), agent.reasons()) == (True, ["start", "settings_changed"])


def test_a_template_that_rewrites_the_start_opens_a_segment(agent, server):
    server.use_template("{{ messages | length }} messages\n" + TEMPLATE)
    first = agent.turn(ASK, "Fine.")
    agent.turn([*ASK, first, user("More")], "Good.")
    assert (text_of(agent.prompt)[0], agent.reasons()) == ("3", ["start", "template"])


def test_an_empty_thought_in_the_prompt_splits_nothing(agent):
    switch = {"chat_template_kwargs": {"enable_thinking": False}}
    first = agent.turn(ASK, "Fine.", **switch)
    agent.turn([*ASK, first, user("More")], "Good.", **switch)
    assert agent.reasons() == ["start", None]


@pytest.mark.parametrize("stop", [None, "Observation:"])
def test_a_cut_reply_is_closed_by_tokens_that_are_not_trained(agent, stop):
    first = agent.turn(ASK, "Act", WORD, stop or "", ends=False, stop=stop)
    assert first["content"] == "Act w300"
    before = len(agent.prompt + agent.sampled[0])
    agent.turn([*ASK, first, user("More")], "Good.")
    (sample,) = agent.read()["samples"]
    assert (sample["token_ids"][before], sample["mask"][before - 1 : before + 1]) == (END, [1, 0])
    assert agent.reasons() == ["start", None]


def test_a_begun_answer_is_read_and_not_trained(agent):
    begun = {"role": "assistant", "content": "It is"}
    rest = agent.turn([*ASK, begun], WORD, continue_final_message=True)
    agent.turn([*ASK, begun | {"content": "It is" + rest["content"]}, user("More")], "Good.")
    found = agent.read()
    assert (text_of(trained(found["samples"][0])), found["complete"]) == (" w300</s>Good.</s>", True)
    assert agent.reasons() == ["start", None]


def test_a_turn_has_the_version_of_the_servers_weights(agent, server):
    """rllm #621"""
    first = agent.turn(ASK, "Fine.")
    server.weight_version = "7"
    agent.turn([*ASK, first, user("More")], "Good.")
    (sample,) = agent.read()["samples"]
    assert [turn["weight_version"] for turn in sample["turns"]] == sample["weight_versions"] == ["0", "7"]
    verified = agent.proxy.post(agent.root + "/verify").json()
    assert (verified["verified_tokens"], verified["not_verifiable"]) == (6, {"weights_changed": 6})


def test_verifying_measures_a_gap(agent, server):
    agent.turn(ASK, WORD, WORD, WORD)
    assert agent.proxy.post(agent.root + "/verify").json()["largest_gap"] == 0
    server.steepness = 1.0
    verified = agent.proxy.post(agent.root + "/verify", json={"max_tokens": 2}).json()
    assert (verified["tokens"], verified["verified_tokens"]) == (4, 2)
    assert verified["largest_gap"] == pytest.approx(true_value(WORD, 1.0) - true_value(WORD))


def test_no_sampling_default_of_the_servers_applies(agent, server):
    agent.turn(ASK, "Fine.", top_k=5)
    sent = next(call.body for call in reversed(server.received) if call.path == "/v1/completions")
    assert (sent["temperature"], sent["top_p"], sent["top_k"]) == (1, 1, 5)
    assert agent.read()["turns"][0]["sampling"] == {"temperature": 1, "top_k": 5}


@pytest.mark.parametrize(("says", "stop"), [(("Hi", WORD), None), (("Hi", WORD, "STOP"), "STOP")])
def test_the_agent_gets_the_entries_that_it_would_get_elsewhere(agent, server, says, stop):
    server.will_say(*says, ends=stop is None)
    (choice,) = agent.post(ASK, return_token_ids=False, logprobs=True, stop=stop).json()["choices"]
    assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["H", "i", " w300"]
    server.will_say(*says, ends=stop is None)
    (choice,) = agent.post(ASK, return_token_ids=False, stop=stop).json()["choices"]
    assert (choice["logprobs"], choice.get("token_ids")) == (None, None)


def test_a_request_that_needs_the_servers_chat_route_says_that_its_ids_differ(agent):
    strict = {"tools": [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]}
    strict |= {"max_tokens": 2, "temperature": 0}
    first, _, ids = read_reply(agent.post(ASK, **strict))
    _, prompt, more = read_reply(agent.post([*ASK, first, user("More")], **strict))
    agent.sampled = [ids, more]
    assert agent.reasons() == ["start", "retokenized"]
    assert agent.read()["samples"][1]["token_ids"] == prompt + more


def test_another_model_does_not_read_these_ids(own_proxy, server, monkeypatch):
    monkeypatch.setattr(server, "models_of", lambda _: ["mock", "other"])
    with own_proxy() as proxy:
        agent = Agent(proxy, server, "one")
        first = agent.turn(ASK, WORD)
        agent.turn([*ASK, first, user("More")], "Good.", model="other")
        assert (WORD in agent.prompt, agent.reasons()) == (False, ["start", "model_changed"])


def test_a_thought_is_not_taken_for_the_same_words_elsewhere(agent):
    first = agent.turn(ASK, "<think>\nWeather now\n</think>\n\n")
    agent.turn([*ASK, first, user("More")], "Good.")
    assert agent.reasons() == ["start", "thoughts_dropped"]


def test_tags_that_the_model_wrote_and_its_template_refuses_end_no_episode(agent, server):
    server.use_template("{% for m in messages if '<|odd|>' in m.content %}{{ refuse() }}{% endfor %}" + TEMPLATE)
    first = agent.turn(ASK, "A <|odd|> call")
    agent.turn([*ASK, first, user("More")], "Good.")
    assert ("<|odd|>" in text_of(agent.prompt), agent.reasons()) == (True, ["start", None])
    assert agent.post([user("My <|odd|> words")]).status_code == 400
