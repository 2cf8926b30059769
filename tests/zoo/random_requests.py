"""Seeded combinations of fields, each a request that the contract allows."""

from dataclasses import dataclass

from tests.zoo.cases import NO_THOUGHT, SCHEMA, WEATHER, assistant, token_of, user
from tests.zoo.scripts import ANSWERS, TOOLS

STOPS = (".", " is", "is a", "ital of", "ser asks", "Paris", "\n\n", "🐙", "京.", "think", "zzz", '"city', "e")
_WORDS = [".", " is", "The", " Paris", " of", "Yes", " a", "!"]


@dataclass(frozen=True)
class Topics:
    """What a model can be asked."""

    answers: dict
    thinking: tuple = ()  # shares, each with fields that turn thinking on or off
    tools: list | None = None
    calling: tuple = (WEATHER,)  # questions that it answers with a call
    stops: tuple = STOPS


TOPICS = {
    "thinker": Topics(ANSWERS, ((0.15, NO_THOUGHT), (0.08, {"reasoning_effort": "none"})), TOOLS),
    "pieces": Topics(ANSWERS),
}


def random_request(chance, oracle, topics):
    def sometimes(share, **fields):
        return fields if chance.random() < share else {}

    def some_tokens():
        return [token_of(oracle, word) for word in chance.sample(_WORDS, chance.randint(1, 2))]

    limit = chance.choice([chance.randint(1, 12), chance.randint(13, 45), 60])
    request = {"max_tokens": limit, "temperature": 0}
    if chance.random() < 0.55:
        request |= {"temperature": chance.choice([0.3, 0.7, 1, 1, 1.4]), "seed": chance.randrange(10**6)}
        request |= sometimes(0.4, top_p=chance.choice([0.5, 0.9, 1])) | sometimes(0.2, top_k=chance.choice([1, 3, 50]))
        request |= sometimes(0.1, min_p=0.1)
    request |= sometimes(0.25, stop=chance.sample(topics.stops, chance.randint(1, 2)))
    request |= sometimes(0.1, stop_token_ids=some_tokens()) | sometimes(0.12, min_tokens=chance.randint(1, limit))
    request |= sometimes(0.12, presence_penalty=chance.choice([-0.5, 0.5, 2])) | sometimes(0.1, frequency_penalty=0.7)
    request |= sometimes(0.15, logit_bias={str(token): chance.choice([-100, -2, 3]) for token in some_tokens()})
    request |= sometimes(0.1, n=2) | sometimes(0.15, return_token_ids=True) | sometimes(0.04, ignore_eos=True)
    request |= sometimes(0.5, stream=True, stream_options={"include_usage": True})
    if "stream" not in request:
        request |= sometimes(0.08, prompt_logprobs=chance.randint(0, 2))

    count = chance.choice([0, 0, 1, 2, 5, 20])
    conversation = _conversation(chance, topics, sometimes)
    if chance.random() < 0.3:
        prompt = oracle.render({name: value for name, value in conversation.items() if name != "tool_choice"})
        return request | {"prompt": prompt, "logprobs": count} | sometimes(0.15, echo=True)
    if "tools" not in conversation:
        conversation |= sometimes(0.04, response_format=SCHEMA)
    return request | conversation | {"logprobs": True, "top_logprobs": count}


def _conversation(chance, topics, sometimes):
    earlier, question = chance.sample(list(topics.answers), 2)
    begun, fields = chance.choice(topics.answers[question]), {}
    for share, switch in topics.thinking:
        fields = fields or sometimes(share, **switch)
    if topics.tools and chance.random() < 0.3:
        question = chance.choice(topics.calling) if chance.random() < 0.7 else question
        fields |= {"tools": topics.tools} | sometimes(0.2, tool_choice=chance.choice(["none", "required"]))
    messages = [user(earlier), assistant(chance.choice(topics.answers[earlier]))] if chance.random() < 0.2 else []
    messages.append(user(question))
    if (roll := chance.random()) < 0.1:
        words = begun.split()
        messages.append(assistant(" ".join(words[: chance.randint(1, len(words))])))
        fields |= {"continue_final_message": True} if roll < 0.07 else {}
    return fields | {"messages": messages}
