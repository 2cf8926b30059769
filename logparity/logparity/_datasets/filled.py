"""Text that knows which of its parts came from a row. The proxy reads those without control tokens."""

from collections.abc import Iterable

from logparity_contract.entries import Json

Span = tuple[int, int]


class Filled(str):
    spans: list[Span]


def from_row(text: str) -> Filled:
    filled = Filled(text)
    filled.spans = [(0, len(text))]
    return filled


def joined(parts: Iterable[str]) -> Filled:
    """A plain string among them is the author's."""
    texts, spans, start = [], [], 0
    for part in parts:
        texts.append(part)
        if isinstance(part, Filled):
            spans += [(start + first, start + end) for first, end in part.spans if first < end]
        start += len(part)
    filled = Filled("".join(texts))
    filled.spans = spans
    return filled


def with_literal(body: Json) -> Json:
    texts = {name: body.get(name) for name in ("prompt", "baseline_prompt")}
    for at, message in enumerate(body.get("messages", ())):
        content = message["content"]
        texts[f"messages[{at}]"] = content if isinstance(content, str) else content[-1]["text"]
    texts |= {f"options[{at}]": option for at, option in enumerate(body["options"])}
    literal = {name: text.spans for name, text in texts.items() if isinstance(text, Filled) and text.spans}
    return body | {"literal": literal} if literal else body
