"""The clients' methods for single prompts. They run on the background loop."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from logparity._client.connected import Connected
from logparity._errors import CommandError, LogparityError, at, misconfigured
from logparity._files.objects import plain
from logparity._labelling.task import Normalize
from logparity._measuring.side import on_side
from logparity._measuring.text_score import Method, score_text
from logparity._measuring.turns import Unscorable
from logparity._requests.asking import Asker
from logparity._requests.in_order import in_order
from logparity._requests.pacing import Pacer
from logparity._results import Choices, Score, by_label, read_choices, read_score
from logparity_contract import paths
from logparity_contract.entries import Json

Messages = Sequence[Mapping[str, Any]]
Options = Iterable[str] | Mapping[str, str | Sequence[str]]
Thinking = bool | Mapping[str, Any] | None
Spans = Mapping[str, Sequence[tuple[int, int]]]


async def choose(
    self: Connected,
    prompt: str | Messages,
    options: Options,
    *,
    terminator: str | None = None,
    normalize: Normalize | None = None,
    baseline_prompt: str | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    literal: Spans | None = None,
    top_logprobs: int = 0,
    think: Thinking = None,
    reasoning_effort: str | None = None,
) -> Choices:
    """The probability of each option after a text, or as the answer to chat messages.

    - `options`: texts; or labels with their wordings, whose probabilities add up: `{"yes": ["Yes", "yes"], "no": "No"}`
    - `terminator`: text that must follow, so that `cat` is not credited with `cats`
    - `normalize`: `"tokens"` or `"bytes"` divides by an option's length; `"unconditional"` subtracts its logprob
      after `baseline_prompt`
    - `tools`, `chat_template_kwargs`, `reasoning_effort`: for the chat template
    - `think`: have the model reason before it answers messages: True, or settings such as `{"max_tokens": 512}`
    - `literal`: spans of characters in which no control token is read, as in `{"prompt": [(8, 23)]}`
    - `top_logprobs`: also list up to 20 tokens that the model expects there
    """
    labels = wordings_of(options)
    texts = [text for wordings in labels.values() for text in wordings] if labels else plain(list(options))
    scoring = {"terminator": terminator, "normalize": normalize, "baseline_prompt": baseline_prompt}
    template: Json = {
        "tools": tools,
        "chat_template_kwargs": chat_template_kwargs,
        "reasoning_effort": reasoning_effort,
    }
    template |= {"think": think}
    body = _about(prompt, options=texts, literal=literal, top_logprobs=top_logprobs or None, **scoring, **template)
    asker = Asker(self._connection())
    try:
        choices = read_choices(await asker.ask(paths.CHOICES, body))
    except (LookupError, TypeError):
        raise misconfigured(f"The reply of {asker.connection.address.name} is not this release's.") from None
    return by_label(choices, labels) if labels else choices


async def score(
    self: Connected,
    text: str | Messages | Iterable[str | Messages],
    *,
    alternatives: int = 0,
    assistant_only: bool = False,
    window: int | None = None,
    stride: int | None = None,
    tools: Sequence[Mapping[str, Any]] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    concurrency: int = 8,
) -> Score | list[Score]:
    """Each token's logprob, and the perplexity, of a text or chat messages. A list of either gives a list.

    - `alternatives`: how many of the most likely tokens to list in each token's `top_logprobs`
    - `assistant_only`: count only what the assistant wrote, with the token that ends each of its turns
    - `window`, `stride`: the tokens that are read at once, by default as many as fit; and how many of them are new in
      each further window of a longer text, by default half
    - `tools`, `chat_template_kwargs`: for the chat template
    - `concurrency`: items of a list in flight
    """
    method = Method(alternatives=alternatives, assistant_only=assistant_only, window=window, stride=stride)
    if concurrency < 1 or isinstance(text, Mapping):
        raise CommandError("Give a text, a list of messages or a list of either, and a concurrency of at least 1.")
    asker = await patient_asker(self, concurrency)

    async def one(prompt: Any) -> Score:
        given = _about(prompt)
        if "messages" in given:
            given = _about(prompt, tools=tools, chat_template_kwargs=chat_template_kwargs, add_generation_prompt=False)
        try:
            return read_score(await on_side(asker, lambda side: score_text(side, given, method)))
        except Unscorable as problem:
            raise LogparityError(f"Cannot score that: {problem}.", status=400, code="invalid_input") from None

    async def numbered(item: tuple[int, Any]) -> Score:
        try:
            return await one(item[1])
        except LogparityError as error:
            raise at(f"Item {item[0]}", error) from None

    items = text if isinstance(text, str) else list(text)
    if isinstance(items, str) or (items and isinstance(items[0], Mapping)):
        return await one(items)
    return [result async for result in in_order(enumerate(items), numbered, concurrency)]


async def tokenize(self: Connected, prompt: str | Messages, *, add_special_tokens: bool | None = None) -> list[int]:
    """The ids that the model reads for a text, or for chat messages."""
    reply = await Asker(self._connection()).ask(paths.TOKENIZE, _about(prompt, add_special_tokens=add_special_tokens))
    return list(reply["tokens"])


async def patient_asker(client: Connected, concurrency: int) -> Asker:
    """It waits for a busy server. One that is not there at all is named at once."""
    asker = Asker(client._connection(), Pacer(concurrency))
    await asker.reach()
    return asker


def wordings_of(options: Options) -> dict[str, list[str]] | None:
    """None unless they are labels."""
    if isinstance(options, str):
        raise TypeError("options must be a sequence of strings, not one string")
    if not isinstance(options, Mapping):
        return None
    labels = {label: [texts] if isinstance(texts, str) else texts for label, texts in options.items()}
    for label, texts in labels.items():
        if not (isinstance(texts, Sequence) and texts and all(isinstance(text, str) for text in texts)):
            raise TypeError(f"the label {label!r} needs a wording, or a list of them: the texts that are to be scored")
    return {label: list(dict.fromkeys(texts)) for label, texts in labels.items()}


def _about(prompt: Any, **fields: Any) -> Json:
    given: Json = {"prompt": prompt} if isinstance(prompt, str) else {"messages": prompt}
    if not isinstance(prompt, str) and isinstance(prompt, Iterable):
        given["messages"] = list(prompt)
    return {name: plain(value) for name, value in (given | fields).items() if value is not None}
