"""The three ways in which a request fails."""


class Refused(Exception):
    """TGI's own error: a JSON body, or an event if the request streams."""

    def __init__(self, message, error_type, status=422):
        self.body = {"error": message, "error_type": error_type}
        self.status = status


class Malformed(Exception):
    """Turned away by axum before any handler runs, so in plain text even if the request streams."""

    def __init__(self, text, status=422):
        self.text = text
        self.status = status


class NotSimulated(Exception):
    """TGI would answer this. A 501 keeps a test from passing on an invented reply."""


def require(condition, message):
    if not condition:
        raise Refused(f"Input validation error: {message}", "validation")
