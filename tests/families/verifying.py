"""Sends requests to a family's model, through the proxy and to the bare server, and says what is wrong."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx

from tests.families import responses
from tests.families.listening import Listener, says_the_same
from tests.families.oracle import FamilyOracle
from tests.families.prompts import is_the_templates
from tests.families.servers import FamilySetup
from tests.live.verifying import assert_announced, refused_clause
from tests.support.responses import RESPONSES, as_response_request, response_of
from tests.support.wire import CHAT, LEGACY, reply_of
from tests.zoo.judge import ZooJudge, flags_of
from tests.zoo.refusals import may_be_refused
from tests.zoo.verifying import SHAPING, chunks_apart, messages_of, without_logprobs

STREAM = {"stream": True, "stream_options": {"include_usage": True}}
# With these the proxy may rightly pick other tokens than the bare server does.
_STEERING = {"logit_bias", "presence_penalty", "frequency_penalty", "min_tokens", "stop_token_ids", "ignore_eos", "n"}


@dataclass
class Trial:
    """One request, and all that is known of it."""

    request: dict
    as_response: bool = False
    reply: dict | None = None
    bare: dict | None = None
    wrong: dict = field(default_factory=dict)
    counts: Counter = field(default_factory=Counter)

    def __str__(self):
        shown = {name: value for name, value in self.request.items() if name not in ("model", "stream_options")}
        lines = [json.dumps(shown | ({"tools": "..."} if "tools" in shown else {}), ensure_ascii=False)]
        lines += [f"{clause}: {str(details[0])[:600]}" for clause, details in self.wrong.items()]
        if self.bare:
            lines += [f"bare: {messages_of(self.bare)}"]
        if self.reply:
            listed = [choice["logprobs"] or {} for choice in self.reply["choices"]]
            tokens = [own.get("tokens") or [entry["token"] for entry in own.get("content") or ()] for own in listed]
            lines += [f"ours: {messages_of(self.reply)} {flags_of(self.reply)}", f"tokens: {tokens}"]
        return "\n    ".join(lines)


@dataclass
class FamilyBench:
    setup: FamilySetup
    oracle: FamilyOracle
    proxy: httpx.Client
    upstream: httpx.Client | None
    listener: Listener | None  # for a server whose chat route the proxy streams
    counts: Counter = field(default_factory=Counter)
    started: float = field(default_factory=time.monotonic)

    @property
    def family(self):
        return self.oracle.family

    def summary(self):
        counts = ", ".join(f"{self.counts[name]} {name}" for name in ("requests", "flagged", "refused", "wrong"))
        return f"{self.setup.model} on {self.setup.server}: {counts} ({time.monotonic() - self.started:.0f} s)"

    def findings(self, trials):
        """Several run at once, so that a server can batch them."""
        self.oracle.spelled  # noqa: B018 - made once, before the threads want it
        with ThreadPoolExecutor(2 if self.setup.server == "llamacpp" else 8) as pool:
            list(pool.map(self.run, trials))
        for trial in trials:
            self.counts += trial.counts + Counter(wrong=int(bool(trial.wrong)))
        return [str(trial) for trial in trials if trial.wrong]

    def run(self, trial):
        trial.request = trial.request | self.setup.usual_fields
        try:
            judge = self.complete(trial)
            if trial.as_response and judge and not trial.wrong:
                self.respond(trial, judge)
        except (AssertionError, KeyError, ValueError) as error:
            trial.wrong["error"] = [repr(error)]

    def complete(self, trial):
        request, is_chat = trial.request, "messages" in trial.request
        response = self.proxy.post(CHAT if is_chat else LEGACY, json=request)
        trial.counts["requests"] += 1
        assert response.status_code < 500, f"{response.status_code} {response.text}"
        if response.status_code == 400 and is_chat and self.upstream and self.ask_bare(trial) is None:
            trial.counts["refused"] += 1  # as the bare server does, or fails
            return None
        if (clause := refused_clause(request, response)) is not None:
            trial.counts["refused"] += 1
            assert_announced(self.proxy, clause, self.setup.served_name)
            if not self.may_refuse(trial, clause):
                trial.wrong["refused"] = [response.text[-400:]]
            return None
        trial.reply = reply_of(request, response.text)
        trial.counts["flagged"] += bool(flags_of(trial.reply))
        prompt = self.prompt_of(trial) if is_chat else None
        judge = ZooJudge(self.oracle, request, self.setup.tolerance, self.setup.habits(self.oracle), prompt)
        trial.wrong |= judge.judge(trial.reply)
        if is_chat:
            self.hold_against_bare(trial)
        is_aligned = is_chat and request.get("stream") and not flags_of(trial.reply)
        ends = self.family.ends.split() if judge.habits.may_miss_calls else ()
        if is_aligned and (apart := chunks_apart(response.text, self.oracle.text(prompt), ends)):
            trial.wrong["V8"] = apart
        return judge

    def tokenize(self, request):
        asked = {name: request[name] for name in SHAPING if name in request}
        response = self.proxy.post("/tokenize", json=asked)
        assert response.status_code == 200, f"/tokenize: {response.text}"
        return response.json()["tokens"]

    def prompt_of(self, trial):
        """The judge then holds the values, the usage and `prompt_token_ids` against what `/tokenize` gave."""
        ids = self.tokenize(trial.request)
        if not is_the_templates(self.oracle, trial.request, ids):
            trial.wrong["C6"] = [f"/tokenize gives {self.oracle.text(ids)[-400:]!r}"]
        return ids

    def ask_bare(self, trial):
        """The bare server's reply without logprobs, or None if it fails."""
        trial.bare = self.bare_reply(self.setup.harmless(trial.request, self.oracle))
        return trial.bare

    def bare_reply(self, request, client=None):
        continuable = {"add_generation_prompt": False} if request.get("continue_final_message") else {}
        once = {"connection": "close"}  # llama.cpp closes some without saying so
        response = (client or self.upstream).post(CHAT, json=continuable | without_logprobs(request), headers=once)
        try:
            return reply_of(request, response.text) if response.status_code == 200 else None
        except (AssertionError, KeyError):  # a stream that ends with an error
            return None

    def may_refuse(self, trial, clause):
        if may_be_refused(self.setup, trial.request, clause):
            return True
        if self.upstream is None or "messages" not in trial.request:
            return False
        if self.setup.is_wrong_when_bare(trial.request, clause) or self.ask_bare(trial) is None:
            return True
        if "continue_final_message" not in trial.request:
            return False
        usage, (*said, _) = trial.bare["usage"], messages_of(trial.bare)[0]
        loses_the_reply = usage["completion_tokens"] > 1 and not any(said)
        ignores_the_field = usage["prompt_tokens"] != len(self.oracle.encode_chat(trial.request))
        return (clause == "F5" and loses_the_reply) or (clause == "C6" and ignores_the_field)

    def hold_against_bare(self, trial):
        request = trial.request
        if self.upstream and (request["temperature"] != 0 or _STEERING & request.keys()):
            return
        if self.upstream and request["messages"][-1]["role"] == "assistant":  # there C6 overrules a server
            trial.bare = self.bare_reply(request, self.proxy)
        elif self.upstream:
            self.ask_bare(trial)
        if trial.bare is None:
            if flags_of(trial.reply):
                trial.wrong["C3"] = ["no server wrote this message, so it must be what the tokens spell"]
            return
        if trial.bare["usage"]["prompt_tokens"] != trial.reply["usage"]["prompt_tokens"]:
            trial.wrong["C6"] = [f"the bare server's usage is {trial.bare['usage']}"]
        elif not (says_the_same(trial.reply, trial.bare, request) or self.is_an_unsteady_stream(trial)):
            trial.wrong["C3"] = ["the message is not the bare server's"]

    def is_an_unsteady_stream(self, trial):
        """Some parsers garble a stream, by how its tokens fall into events. Then only one run can be compared."""
        request = trial.request
        if not request.get("stream"):
            return False
        whole = self.bare_reply({name: value for name, value in request.items() if name not in STREAM})
        if not self.listener:  # llama.cpp never sends the text that it held back for a stop string
            return "stop" in request and whole is not None and says_the_same(trial.reply, whole, request)
        is_garbled = flags_of(trial.reply) or whole is None or not says_the_same(trial.bare, whole, {})
        return is_garbled and self.listener.passes_the_stream_on(request)

    def respond(self, trial, judge):
        request = as_response_request(trial.request)
        response = response_of(request, self.proxy.post(RESPONSES, json=request))
        trial.counts += Counter(requests=1, flagged=int(bool(flags_of(response))))
        may_vary = bool(request.get("stream") and self.listener and (flags_of(response) or flags_of(trial.reply)))
        trial.wrong |= responses.wrong_in(response, trial.reply, judge, may_vary=may_vary)


def assert_none(findings):
    print(*findings, sep="\n")
    assert not len(findings), f"{len(findings)} findings"
