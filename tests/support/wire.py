"""Reads replies as a client would, and folds a stream into the shape of a whole reply."""

import json

CHAT = "/v1/chat/completions"
LEGACY = "/v1/completions"


def events(text):
    """The data of each event: a document, or the string "[DONE]"."""
    data = [line[5:].strip() for line in text.replace("\r\n", "\n").split("\n") if line.startswith("data:")]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


def reply_of(request, text):
    if not request.get("stream"):
        return json.loads(text)
    *chunks, last = events(text)
    assert last == "[DONE]", last
    return fold(chunks)


def out_of_step(text):
    """The events of a chat stream whose entries do not spell their text (V8).

    A token at either end may hold more, such as white space that a parser drops, or the start of a stop string.
    """
    found = []
    for choice in (choice for event in events(text)[:-1] for choice in event["choices"]):
        delta, entries = choice["delta"], (choice["logprobs"] or {}).get("content") or []
        said = delta.get("reasoning_content") or delta.get("reasoning") or delta.get("content")
        pieces = [bytes(entry["bytes"] or b"") for entry in entries]
        if said and not _spells(pieces, said):
            found.append((said, pieces))
    return found


def _spells(pieces, said):
    def holds(some):
        return said in b"".join(some).decode(errors="replace")

    return holds(pieces) and not any(
        len(pieces) > 1 and holds(fewer) for fewer in (pieces[1:], pieces[:-1]) if "\ufffd" not in said
    )


def fold(chunks):
    reply, choices = {}, {}
    for chunk in chunks:
        assert "error" not in chunk, chunk
        reply |= {name: value for name, value in chunk.items() if value is not None}
        for part in chunk["choices"]:
            _append(choices.setdefault(part["index"], {}), part)
    for choice in choices.values():
        if "delta" in choice:
            choice["message"] = choice.pop("delta")
    return reply | {"choices": list(choices.values())}  # in the order in which they were opened


def _append(whole, part):
    for name, value in part.items():
        if name == "tool_calls" and value:  # a busy vLLM puts several parts of one call in one delta
            calls = whole[name] = whole.get(name) or []
            for call in value:
                calls += [{} for _ in range(call["index"] + 1 - len(calls))]
                _append(calls[call["index"]], call)
        elif whole.get(name) is None or name in ("index", "role", "type", "finish_reason"):
            whole[name] = json.loads(json.dumps(value)) if value is not None else whole.get(name)
        elif isinstance(value, dict):
            _append(whole[name], value)
        elif isinstance(value, str | list):
            whole[name] += value
