"""Errors as servers word them, and what a caller is told."""

import json

import pytest

from logparity_adapters.client.reading import http_error

_INVALID = "1 validation error:\n  {'type': 'greater_than_equal', 'loc': ('body', 'top_k')}"


@pytest.mark.parametrize(
    ("status", "body", "meant", "words"),
    [
        (400, "", 400, "The upstream gave no reason."),
        (500, {"error": {"message": ""}}, 502, "The upstream gave no reason."),
        (500, {"error": {"message": f'{_INVALID}\n\n  File "/srv/app.py", line 3'}}, 400, _INVALID),
        (404, {"error": "generation thread died"}, 502, "generation thread died"),
        (404, {"error": "No such model"}, 404, "No such model"),
    ],
)
def test_an_error_has_a_reason_and_blames_the_right_side(status, body, meant, words):
    error = http_error(status, json.dumps(body).encode() if body else b"", {})
    assert (error.status, error.message.endswith(words)) == (meant, True)
