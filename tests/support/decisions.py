"""Clauses D2 to D4 done the slow, plain way on the oracle, from the prompt as docs/decisions.md gives it."""

import json
import math
import string

import pytest

from tests.support.choices import true_options

TICKET = "I was charged twice for March, and the refund has not come. Please fix this today."
REFUND = {"type": "predicate", "name": "refund", "instructions": "Does the customer want money back?"}
TEAM = {
    "type": "choice",
    "instructions": "Which team should answer?",
    "choices": [{"value": "sales"}, {"value": "billing", "description": "Payments"}, {"value": True}],
}
MOOD = {
    "type": "score",
    "instructions": "How angry is the customer?",
    "levels": [{"label": "calm"}, {"label": "annoyed", "description": "But polite"}, {"label": "furious"}],
}


def many(count):
    return {"type": "choice", "instructions": "Which?", "choices": [{"value": f"q{at}"} for at in range(count)]}


def askings(text, question, orders=None):
    """For each order: the user's message, what is scored, and the index of the option that each of those stands for."""
    head = f"{text}\n\n---\n\nQuestion: {question['instructions']}\n"
    if question["type"] == "predicate":
        return [(head + "Answer with only Yes or No.", ["Yes", "No"], [0, 1])]
    options = question.get("choices") or question["levels"]
    names = [option.get("label", option.get("value")) for option in options]
    names = [name if isinstance(name, str) else json.dumps(name) for name in names]
    lines = [n + (f": {o['description']}" if "description" in o else "") for n, o in zip(names, options, strict=True)]
    count, first = len(options), 10 if len(options) <= 90 else 100
    markers = list(string.ascii_uppercase[:count]) if count <= 26 else [str(first + at) for at in range(count)]
    tail = f"Answer with only the {'letter' if count <= 26 else 'number'} of the best option."
    turned = [list(range(count))]
    if question["type"] == "choice":
        ranked, orders = sorted(range(count), key=names.__getitem__), min(count, orders or max(2, 256 // count))
        turned = [ranked[turn:] + ranked[:turn] for turn in (number * count // orders for number in range(orders))]
    listings = ("".join(f"{m}. {lines[at]}\n" for m, at in zip(markers, order, strict=True)) for order in turned)
    return [(head + listing + tail, markers, order) for listing, order in zip(listings, turned, strict=True)]


def true_answer(oracle, text, question, orders=None):
    """The probabilities in the question's own order, the labels' mass, and each order's winner."""
    rows = []
    for content, markers, order in askings(text, question, orders):
        _, scored = true_options(oracle, oracle.render({"messages": [{"role": "user", "content": content}]}), markers)
        rows.append([scored[order.index(index)].logprob for index in range(len(order))])
    means = [sum(column) / len(rows) for column in zip(*rows, strict=True)]
    weights = [math.exp(mean - max(means)) for mean in means]
    mass = sum(math.exp(value) for row in rows for value in row) / len(rows)
    return [weight / sum(weights) for weight in weights], mass, [row.index(max(row)) for row in rows]


def probabilities_of(answer):
    if answer["type"] == "predicate":
        return [answer["probability"], 1 - answer["probability"]]
    return [listed["probability"] for listed in answer["probabilities"]]


def assert_right(oracle, text, question, answer, orders=None):
    """Returns the largest difference."""
    true, mass, winners = true_answer(oracle, text, question, orders)
    given, count, best = probabilities_of(answer), len(true), true.index(max(true))
    assert (answer["type"], answer["name"], answer["orders"]) == (question["type"], question.get("name"), len(winners))
    assert given == pytest.approx(true, abs=1e-3)
    assert answer["label_mass"] == pytest.approx(mass, rel=1e-2)
    assert answer["flips"] == pytest.approx(sum(winner != best for winner in winners) / len(winners))
    if question["type"] == "choice":
        values = [choice["value"] for choice in question["choices"]]
        assert json.dumps([listed["value"] for listed in answer["probabilities"]]) == json.dumps(values)
        assert answer["choice"] == values[best]
        assert answer["confidence"] == pytest.approx((count * true[best] - 1) / (count - 1), abs=2e-3)
    if question["type"] == "score":
        spread = sum(chance * abs(level - best) for level, chance in enumerate(true))
        even = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
        assert answer["score"] == pytest.approx(sum(level * chance for level, chance in enumerate(true)), abs=5e-3)
        assert answer["confidence"] == pytest.approx(max(0, 1 - spread / even), abs=5e-3)
    return max(abs(one - other) for one, other in zip(given, true, strict=True))
