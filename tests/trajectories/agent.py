"""An agent in front of the talking mock."""

from tests.support.episodes import read_reply, samples_of, trained
from tests.support.mock_vllm import BEST
from tests.zoo.scripts import TOOLS

WORD = BEST  # spelled " w300", which the tokenizer splits into bytes
THOUGHT = "<think>\nHmm.\n</think>\n\n"
CALL = '<tool_call>\n{"name":"get_weather","arguments":{"city":"Paris","metric":false,"days":2.0}}\n</tool_call>'
RETRY = {"x-stainless-retry-count": "1"}


def user(text):
    return {"role": "user", "content": text}


def result(message, text="sunny"):
    return {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": text}


def without_thought(message):
    return {name: value for name, value in message.items() if not name.startswith("reasoning")}


class Agent:
    """`sampled` has the ids of each reply that it has scripted."""

    def __init__(self, proxy, server, name):
        self.proxy, self.server, self.name = proxy, server, name
        self.root = f"/trajectories/{name}"
        self.url = f"{str(proxy.base_url).rstrip('/')}{self.root}/v1"
        self.sampled, self.prompt = [], None

    def post(self, messages, headers=None, **fields):
        body = {"messages": messages, "tools": TOOLS, "max_tokens": 500, "return_token_ids": True} | fields
        return self.proxy.post(self.root + "/v1/chat/completions", json=body, headers=headers)

    def turn(self, messages, *says, ends=True, **options):
        """Returns the reply's message."""
        self.sampled.append(self.server.will_say(*says, ends=ends))
        message, self.prompt, ids = read_reply(self.post(messages, **options))
        assert ids == self.sampled[-1]
        return message

    def read(self):
        return samples_of(self.proxy, self.name)

    def reasons(self):
        """Why each turn opened a segment. It checks on the way that all that was sampled is trained once."""
        found = self.read()
        spans = {t["turn"]: s["token_ids"][t["start"] : t["end"]] for s in found["samples"] for t in s["turns"]}
        assert [spans[number] for number in sorted(spans)] == self.sampled
        assert sum(len(trained(sample)) for sample in found["samples"]) == sum(map(len, self.sampled))
        return [turn["opens_segment"] for turn in found["turns"] if turn["status"] == "done"]
