"""Requests that a launch once made wrong, on SmolLM2. Each is judged whole, and against its stated answer."""

import random
import shlex
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.live.targets import launched
from tests.support.judge import violations
from tests.support.serving import answers, client_for, proxy_in_process
from tests.support.wire import CHAT, LEGACY, reply_of
from tests.zoo.cases import FRANCE, OCTOPUS, assistant, user
from tests.zoo.servers import Setup

vllm, sglang, llamacpp, ollama = map(pytest.mark.server, ("vllm", "sglang", "llamacpp", "ollama"))
older_sglang, newest_llamacpp = map(pytest.mark.server, ("sglang-0.5.20", "llamacpp-newest"))

ICE = [user("Is ice cold?"), assistant("Yes.")]
WATER = "Water freezes when the"


class Asker:
    def __init__(self, proxy, oracle):
        self.proxy, self.oracle = proxy, oracle

    def send(self, **fields):
        asking = {"logprobs": True, "top_logprobs": 2} if "messages" in fields else {"logprobs": 2}
        request = {name: value for name, value in ({"temperature": 0} | asking | fields).items() if value is not None}
        return request, self.proxy.post(CHAT if "messages" in fields else LEGACY, json=request)

    def reply(self, **fields):
        request, response = self.send(**fields)
        assert response.status_code == 200, response.text
        if "logprobs" in request:
            assert violations(self.oracle, request, response.text) == {}
        return reply_of(request, response.text)

    def choice(self, **fields):
        return self.reply(**fields)["choices"][0]

    def error(self, **fields):
        _, response = self.send(**fields)
        assert response.status_code == 400, response.text
        return response.json()["error"]


@pytest.fixture
def launch(oracle):
    @contextmanager
    def running(server, flags="", **variables):
        with (
            launched(server, shlex.split(flags), variables=variables) as upstream,
            proxy_in_process("--no-access-log", "--upstream", upstream) as url,
            client_for(url) as proxy,
        ):
            yield Asker(proxy, oracle)
            assert answers(f"{upstream}/v1/models")

    return running


@sglang
def test_a_prompt_that_would_be_truncated_is_refused(launch):
    prompt = (
        ": The staff were kind and the bread was warm, the soup was rich, the fish was fresh, the wine was cheap, "
        "the room was quiet, the music was soft and the view from our table was lovely.\n"
        "Question: what is the capital of France?\nAnswer: The capital of France is"
    )
    with launch("sglang", "--allow-auto-truncate --context-length 64 --skip-server-warmup") as ask:
        assert ask.error(prompt=prompt, max_tokens=1)["code"] == "context_length_exceeded"
        assert ask.error(prompt=prompt, max_tokens=0, echo=True)["code"] == "context_length_exceeded"
        assert ask.error(messages=[user(prompt[:130])], max_tokens=1)["code"] == "context_length_exceeded"
        scored = ask.proxy.post("/v1/choices", json={"prompt": prompt, "options": [" Paris", " Rome"]})
        assert scored.json()["error"]["code"] == "context_length_exceeded"
        assert ask.choice(prompt=prompt[100:], max_tokens=1)["text"] == " Paris"


@sglang
def test_a_final_assistant_message_stays_the_assistants(launch):
    with launch("sglang") as ask:
        for flags in ({}, {"add_generation_prompt": False}):
            reply = ask.reply(messages=ICE, max_tokens=1, return_token_ids=True, prompt_logprobs=0, **flags)
            at = reply["prompt_token_ids"].index(ask.oracle.token("Yes"))
            values = [next(iter(row.values()))["logprob"] for row in reply["prompt_logprobs"][at : at + 2]]
            assert values == pytest.approx([-2.856, -4.564], abs=2e-3)


@sglang
def test_a_stop_string_waits_for_min_tokens(launch):
    with launch("sglang") as ask:
        _, response = ask.send(prompt=WATER, max_tokens=4, min_tokens=3, stop=[" is"])
        (choice,) = response.json()["choices"]
        assert (choice["text"], choice["finish_reason"]) == (" temperature is below ", "length")
        unstopped = ask.choice(prompt=WATER, max_tokens=4)["logprobs"]["token_logprobs"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(unstopped, abs=1e-3)


@older_sglang
def test_penalties_that_lag_do_not_show(launch):
    with launch("sglang-0.5.20", OVERLAP="1") as ask:
        listed = ask.choice(prompt="1, 2, 3, 4,", max_tokens=5, logprobs=1, presence_penalty=1.5)["logprobs"]
        assert listed["token_logprobs"][listed["tokens"].index(",", 2)] == pytest.approx(-0.295, abs=2e-3)


@older_sglang
def test_min_p_does_not_reach_deterministic_mode(launch):
    flags = "--enable-deterministic-inference --skip-server-warmup"
    with launch("sglang-0.5.20", flags, DETERMINISTIC="1") as ask:
        assert ask.error(prompt="Hi", max_tokens=2, temperature=1, min_p=0.1)["param"] == "min_p"
        assert ask.error(messages=[user("Hi")], temperature=1, min_p=0.1, logprobs=None, top_logprobs=None)
        assert len(ask.choice(prompt="Hi", max_tokens=2, logprobs=1, temperature=None)["logprobs"]["tokens"]) == 2


@vllm
def test_speculation_costs_only_the_fields_that_it_cannot_take(launch):
    config = '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3, "prompt_lookup_min": 2}'
    flags = f"--speculative-config '{config}' --max-model-len 256 --max-num-batched-tokens 256 --max-num-seqs 4"
    colours = {"prompt": "red green blue red green blue red green blue red green", "max_tokens": 6}
    with launch("vllm", flags) as ask:
        assert ask.choice(**colours)["text"] == " green" * 6
        assert ask.error(**colours, temperature=1, min_p=0.1)["param"] == "min_p"
        assert ask.error(**colours, temperature=1, logit_bias={"5": 1}, logprobs=None)["param"] == "logit_bias"
        for logprobs in (2, None):  # it would end the CPU build
            assert ask.error(**colours, temperature=1, top_k=2, logprobs=logprobs)["param"] == "top_k"
        sampled = colours | {"temperature": 1, "top_p": 0.9}  # the CPU build does not apply these to a draft
        assert ask.error(**sampled)["param"] == "temperature"
        assert ask.choice(**sampled | {"max_tokens": 1})["logprobs"]
        assert ask.choice(**sampled, logprobs=None)["finish_reason"]


@llamacpp
def test_a_cache_is_not_reused_for_another_prompt(launch):
    opening, ending = "Here is a restaurant review to be classified.", " We paid the bill and left at nine."
    bad = " The soup was cold, the waiter was rude and the fish was rotten."
    with launch("llamacpp", "--cache-reuse 4") as ask:
        ask.choice(prompt=f"{opening}{bad}{ending} Overall the dinner was", max_tokens=1)
        (top,) = ask.choice(prompt=f"{opening}{ending} Overall the dinner was", max_tokens=1)["logprobs"][
            "top_logprobs"
        ]
        assert top[" great"] == pytest.approx(-2.076, abs=2e-3)
        assert top.get(" a", -2.646) == pytest.approx(-2.646, abs=2e-3)


@llamacpp
def test_a_reply_ends_where_the_context_would_shift(launch):
    things = ("lamp", "chair", "kettle", "spoon", "bucket", "ladder", "hammer", "pillow")
    text = "Continue the list. " + "".join(f"Item {n} is a {things[n % 8]}. " for n in range(28)) + "Item "
    with launch("llamacpp", "-c 512 --context-shift") as ask:
        for route in ({}, {"reasoning_format": "none"}):  # that field needs the server's chat route
            asked = {"messages": [user(text)], "typical_p": 1.0, **route}
            unlimited = ask.reply(**asked, max_tokens=None)
            for reply in (unlimited, ask.send(**asked, max_tokens=12)[1].json()):
                assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", 256)
                assert reply["choices"][0]["message"] == unlimited["choices"][0]["message"]
        assert ask.error(messages=[user(text * 2)], max_tokens=1)["code"] == "context_length_exceeded"


@llamacpp
def test_a_final_assistant_message_is_closed_unless_it_is_continued(launch):
    with launch("llamacpp") as ask:
        flags = {"continue_final_message": False, "add_generation_prompt": True}
        assert len(ask.reply(messages=ICE, max_tokens=2, return_token_ids=True, **flags)["prompt_token_ids"]) == 42


@llamacpp
def test_stop_token_ids_end_the_reply(launch):
    with launch("llamacpp") as ask:
        (choice,) = ask.send(prompt=WATER, max_tokens=4, stop_token_ids=[314])[1].json()["choices"]
        assert (choice["text"], choice["finish_reason"]) == (" temperature", "stop")
        unstopped = ask.choice(prompt=WATER, max_tokens=2)["logprobs"]["token_logprobs"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(unstopped, abs=1e-3)


@llamacpp
def test_progress_events_are_not_taken_for_tokens(launch):
    with launch("llamacpp") as ask:
        asked = {"prompt": WATER, "max_tokens": 2, "stream": True}
        assert ask.choice(**asked, return_progress=True)["text"] == ask.choice(**asked)["text"]


@llamacpp
def test_drafted_tokens_have_their_values(launch):
    asked = {"messages": [user(FRANCE)], "max_tokens": 8, "stream": True}
    with launch(
        "llamacpp", "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 4"
    ) as ask:
        for logprobs in ({}, {"logprobs": None, "top_logprobs": None}):
            assert ask.choice(**asked, **logprobs)["message"]["content"] == "The capital of France is Paris."


@newest_llamacpp
@pytest.mark.parametrize("fields", [{"ignore_eos": False}, {"grammar": "root ::= [A-Za-z ]+"}])
def test_a_launchs_bias_outlasts_its_bans(launch, fields):
    with launch("llamacpp-newest", "--ignore-eos --logit-bias 314+100") as ask:
        request, response = ask.send(prompt="Hello", max_tokens=2, **fields)
        assert response.json()["choices"][0]["text"] == " is is"
        assert violations(ask.oracle, request, response.text).keys() == {"F5"}  # the bias moves the greedy pick


@newest_llamacpp
def test_a_token_that_a_launch_bans_is_no_end_token(launch):
    with launch("llamacpp-newest", "--logit-bias 1876-inf") as ask:
        asked = {"prompt": "One, two, three,", "max_tokens": 2, "logprobs": 0}
        banned, forced = (
            ask.send(**asked, **more)[1].json()["choices"][0] for more in ({}, {"logit_bias": {"1876": 100}})
        )
        assert banned["logprobs"]["tokens"][0] == " and"
        assert (forced["text"], forced["finish_reason"]) == (" four four", "length")


@pytest.fixture
def with_switch(launch, folder):
    with launch("llamacpp", f"--chat-template-file {folder}/switch.jinja") as ask:
        yield ask


@llamacpp
def test_a_continued_message_is_not_repeated(with_switch):
    choice = with_switch.choice(messages=ICE, max_tokens=2, continue_final_message=True)
    assert choice["message"]["content"] == " Ice is"


@llamacpp
def test_a_stop_string_under_a_thinking_template(with_switch):
    assert with_switch.choice(messages=[user("Hi")], max_tokens=6, stop=["!"])["message"]["content"] == "Hello"


@llamacpp
def test_a_penalty_under_a_thinking_template(with_switch):
    asked = {"messages": [user("Hi")], "max_tokens": 2, "frequency_penalty": 0.5}
    plain = with_switch.choice(**asked, logprobs=None, top_logprobs=None)
    assert plain["message"]["content"] == with_switch.choice(**asked)["message"]["content"] == "Hello!"


@ollama
def test_the_repeat_limit_is_named(launch):
    asked = {"prompt": " ".join(["green"] * 13), "max_tokens": 36, "repetition_penalty": 1}
    with launch("ollama") as ask:
        for logprobs in (0, None):
            assert "repeat limit" in ask.error(**asked, logprobs=logprobs)["message"]


@contextmanager
def thinker_on_ollama():
    with (
        Setup("ollama", "thinker").upstream() as upstream,
        proxy_in_process("--no-access-log", "--upstream", upstream, "--model", "thinker") as url,
        client_for(url) as proxy,
    ):
        yield proxy


@ollama
def test_an_ending_in_the_last_token_allowed_is_seen():
    def ending(**fields):
        request = {"temperature": 0} | fields
        (choice,) = reply_of(request, proxy.post(LEGACY, json=request).text)["choices"]
        return choice["text"], choice["finish_reason"]

    with thinker_on_ollama() as proxy:
        for way in ({}, {"stream": True}, {"logprobs": 0}, {"logprobs": 0, "stream": True}):
            # What follows is <|im_start|>, which the Modelfile makes a stop.
            assert ending(prompt="<|im_start|>user\nHello<|im_end|>\n", max_tokens=1, **way) == ("", "stop"), way
            asked = {"prompt": "<|im_start|>user\nWhat is the", "max_tokens": 2} | way
            text, _ = ending(**asked)
            assert ending(**asked, stop=[text[-3:]]) == (text[:-3], "stop"), way


@ollama
def test_replies_that_are_given_up_do_not_hang_the_server():
    def asking(text, **fields):
        prompt = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        return {"model": "thinker", "prompt": prompt, "max_tokens": 60, "temperature": 0, "logprobs": 2} | fields

    requests = [
        asking("Name a colour."),
        asking(OCTOPUS, logprobs=0, stream=True),
        asking("Hello", max_tokens=2, temperature=0.7, top_p=0.8, seed=3),
    ]
    with thinker_on_ollama() as proxy:
        assert {proxy.post(LEGACY, json=request, timeout=6).status_code for request in requests * 30} <= {200, 400}


OWN_SAMPLERS = [
    *("--xtc-probability 1 --xtc-threshold 0.02", "--typical 0.5", "--top-nsigma 1", "--dry-multiplier 0.8"),
    *("--dynatemp-range 0.5", "--mirostat 2", "--ignore-eos", "--sampling-seq ta"),
]


@pytest.mark.parametrize(
    ("server", "flags"),
    [
        *(pytest.param("llamacpp", flags, marks=llamacpp) for flags in OWN_SAMPLERS),
        # Older builds ignore a launch's bias.
        *(pytest.param("llamacpp-newest", flags, marks=newest_llamacpp) for flags in [*OWN_SAMPLERS, "-l 1876-inf"]),
    ],
)
def test_a_launchs_own_sampler_is_never_left_out_of_sampling_values(oracle, server, flags):
    neutral = {"temperature": 1, "top_k": -1, "top_p": 1, "min_p": 0, "prompt": "One, two, three,", "max_tokens": 1}
    with (
        launched(server, shlex.split(flags)) as upstream,
        proxy_in_process("--upstream", upstream, "--no-access-log") as url,
        client_for(url) as proxy,
    ):
        ask = Asker(proxy, oracle)
        assert ask.error(**neutral, logprobs_mode="sampling")["param"] == "logprobs_mode"
        assert ask.send(**neutral)[1].status_code == 200


@pytest.mark.server("sglang-0.3.0")
def test_clients_that_pass_the_proxy_by_make_no_score_wrong(oracle):
    ids, done, pauses = oracle.encode(f"{WATER} temperature falls"), threading.Event(), random.Random(0)
    truth = pytest.approx(oracle.logprobs(ids)[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3)
    scoring = {"return_logprob": True, "sampling_params": {"temperature": 0, "max_new_tokens": 0}}

    def disturb(seed):
        chance = random.Random(seed)
        while not done.wait(chance.random() / 3):
            bare.post(
                "/generate",
                json=scoring | {"input_ids": chance.sample(range(99, 999), 6), "logprob_start_len": 3},
            )

    def late(client, path, body):
        time.sleep(pauses.random() / 3)  # only a batch's later prompts are mixed up
        return client.post(path, json=body)

    def bare_values():
        reply = late(bare, "/generate", scoring | {"input_ids": ids, "logprob_start_len": 0}).json()
        return [row[0] for row in reply["meta_info"]["input_token_logprobs"][1:]]

    with (
        launched("sglang-0.3.0") as upstream,
        proxy_in_process("--no-access-log", "--upstream", upstream) as url,
        client_for(url) as proxy,
        client_for(upstream) as bare,
        ThreadPoolExecutor(4) as pool,
    ):
        try:
            pool.map(disturb, range(4))
            mixed = sum(bare_values() != truth for _ in range(30))
            replies = [
                late(proxy, LEGACY, {"prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 0}) for _ in range(30)
            ]
        finally:
            done.set()
    served = [reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:] for reply in replies if reply.is_success]
    print(f"\nOf 30, the bare server mixed up {mixed}, and the proxy served {len(served)}")
    assert (mixed > 0, len(served) > 20, served) == (True, True, [truth] * len(served))
