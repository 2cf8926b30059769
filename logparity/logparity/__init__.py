"""Logprobs with one meaning on every server.

These names, `logparity.ray` and the `logparity` command are the public interface.
Every other module and package is internal.
"""

from logparity._client.clients import AsyncClient, Client
from logparity._results import Choices, LogparityError, Option, Score, Token
from logparity._server.middleware import Middleware

__all__ = ["AsyncClient", "Choices", "Client", "LogparityError", "Middleware", "Option", "Score", "Token"]
