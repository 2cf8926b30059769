"""Holds a response against the chat reply to the same request, which has been judged already (R1, R2)."""

from itertools import accumulate

from tests.support.responses import entries_in
from tests.support.responses import said_in as said_in_response
from tests.zoo.judge import flags_of
from tests.zoo.reading import parsed, said_in, shown


def wrong_in(response, reply, judge, *, may_vary):
    """What is wrong with the response, by clause. `judge` is the one that passed the chat reply.

    The message `may_vary` from run to run where the server's parser garbles streams.
    """
    choice = reply["choices"][0]
    thought, content, calls = said_in_response(response)
    said = (thought, content, [(name, parsed(arguments)) for name, arguments in calls])
    status = "incomplete" if choice["finish_reason"] == "length" else "completed"
    is_same = (said, flags_of(response)) == (said_in(choice["message"]), flags_of(reply))
    if response["status"] != status or not (is_same or may_vary):
        return {"R1": [f"the response has {said}, {response['status']}, {flags_of(response)}"]}
    entries = (choice["logprobs"] or {}).get("content") or []
    for item in response["output"]:  # calls come last, also after text that followed them
        remaining, owned = iter(entries), entries_in({"output": [item]})
        if not all(any(_is_same(own, entry, judge) for entry in remaining) for own in owned):
            return {"R2": [f"these are not chat's entries: {owned}"]}
    if flags_of(reply) or flags_of(response) or judge.readings[0] is None:
        return {}
    faults = list(_misplaced(response, judge))
    return {"R2": faults} if faults else {}


def _is_same(own, entry, judge):
    pairs = list(zip((own, *own["top_logprobs"]), (entry, *entry["top_logprobs"]), strict=False))
    has_values = all(judge.close(first["logprob"], second["logprob"]) for first, second in pairs)
    is_whole = len(own["top_logprobs"]) == len(entry["top_logprobs"])
    return (own["token"], own["bytes"]) == (entry["token"], entry["bytes"]) and has_values and is_whole


def _misplaced(response, judge):
    reading = judge.readings[0]
    for kind, item_type in (("reasoning", "reasoning"), ("content", "message")):
        parts = [item["content"][0] for item in response["output"] if item["type"] == item_type]
        given = [entry for part in parts for entry in part["logprobs"]]
        text, expected = "".join(part["text"] for part in parts), _tokens_in(kind, reading, judge)
        for end in judge.oracle.family.ends.split() if judge.habits.may_miss_calls else ():  # it has no entry
            text = text.removesuffix(end)
        spanned = "".join(shown(own) for own_kind, own in reading.spans if own_kind == kind)
        has_more = "".join(text.split()) != "".join(spanned.split())  # a delimiter or a cut call was left in
        is_cut = judge.stops and text[-1:].isspace() and given[-1]["token"][0].isspace()  # the token's space is text
        if expected not in (_words(given), _words(given[:-1] if is_cut else given)) and not (
            has_more and _spell(given, text)
        ):
            yield f"{text!r} has the entries {[entry['token'] for entry in given]}, and not {expected}"
        elif not has_more and text.strip() and not _spell(given, text):
            yield f"{text!r} is not what exactly these spell: {[entry['token'] for entry in given]}"
    functions = [item for item in response["output"] if item["type"] == "function_call"]
    if functions:
        given, expected = _words(functions[0].get("logprobs", ())), _tokens_in("call", reading, judge)
        if (given[: len(expected)] if reading.has("cut") else given) != expected:
            yield f"the first call has the entries {given}, and not {expected}"


def _words(entries):
    return [entry["token"] for entry in entries if entry["token"].strip()]


def _spell(entries, text):
    """With no entry to spare at either end. A special token may be in the text, or not."""

    def holds(some):
        with_special = b"".join(bytes(entry["bytes"]) or entry["token"].encode() for entry in some)
        without = b"".join(bytes(entry["bytes"]) for entry in some)
        return any(
            "".join(text.split()) in "".join(d.decode(errors="replace").split()) for d in (with_special, without)
        )

    def is_spare(entry, edge, others):
        if entry["token"].isspace():
            return not edge.isspace()
        if edge.isspace() and entry["token"].startswith(edge):  # a stop string has cut it after its space
            return False
        return "\ufffd" not in text and holds(others)

    if not entries or not holds(entries):
        return False
    return not is_spare(entries[0], text[0], entries[1:]) and not is_spare(entries[-1], text[-1], entries[:-1])


def _tokens_in(kind, reading, judge):
    """The names of the tokens that reach into spans of this kind, without those that are only white space."""
    sizes = [len(text.encode(errors="surrogateescape")) for _, text in reading.spans]
    ends = zip(reading.spans, sizes, accumulate(sizes), strict=True)
    inside = {at for (own, _), size, end in ends if own == kind for at in range(end - size, end)}
    names, start = [], 0
    for token in judge.ids[0]:
        piece = judge.oracle.pieces[token]
        if any(start + at in inside and not piece[at : at + 1].isspace() for at in range(len(piece))):
            names.append(judge.oracle.spell(token))
        start += len(piece)
    return names
