"""What the server's flags add to every request, and how a request is kept clear of that."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.client.upstream import Upstream
from logparity_contract.backend import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported
from logparity_contract.influences import GRAMMAR_FIELDS

# An empty list of stops means the launch's, so a request without any names one that no text holds.
_NEVER = "\U0010ffff\U0010ffff"
# No field clears a default grammar, but this makes it wait for a word that never comes.
_SLEEPING_GRAMMAR = {"grammar_lazy": True, "grammar_triggers": [{"type": 1, "value": _NEVER}]}
_FORCE = 1000
_OFF = {"min_tokens": "0", "ignore_eos": "false"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    end_tokens: frozenset[int] = frozenset()
    stops: tuple[str, ...] = ()  # --reverse-prompt
    grammar: str = ""  # --grammar or --json-schema
    ignores_ends: bool = False  # --ignore-eos
    written_ends: tuple[str, ...] = ()  # under --special, the end tokens' texts, which would be part of a message
    has_budget: bool | None = None  # --reasoning-budget

    @property
    def defaults(self) -> Json:
        """As fields, so that plans take them into account. Requests then say in full what they want."""
        stated = {"stop": list(self.stops), "grammar": self.grammar, "ignore_eos": self.ignores_ends}
        return {name: value for name, value in stated.items() if value}

    @property
    def unconstrained(self) -> Json:
        """For the token route."""
        return _SLEEPING_GRAMMAR if self.grammar else {}

    def for_tokens(self, body: Json) -> Json:
        body = {"ignore_eos": False, **body, "stop": body.get("stop") or [_NEVER]}
        if body.get("grammar") == self.grammar:  # the server adds it, unless the request has another
            del body["grammar"]
        return body

    def for_chat(self, body: Json) -> Json:
        return self.for_tokens(body | {"stop": [*body.get("stop", ()), *self.written_ends]})

    def check_grammar(self, fields: Mapping[str, Any], *, on_chat_route: bool) -> None:
        """The server ends when a grammar allows only tokens that something else forbids."""
        binds_tools = on_chat_route and "tools" in fields and fields.get("tool_choice") != "none"
        for name in ("min_tokens", "ignore_eos"):
            if fields.get(name) and (binds_tools or not GRAMMAR_FIELDS.isdisjoint(fields)):
                problem = f"The backend cannot honour {name} together with a grammar"
                raise Unsupported(Clause.F1, problem, f"Set {name} to {_OFF[name]}", param=name)
        has_budget = self.has_budget or "thinking_budget_tokens" in fields
        if on_chat_route and has_budget and "grammar" in fields:
            problem = "The backend cannot honour a reasoning budget together with a grammar"
            raise Unsupported(Clause.F1, problem, "Use response_format", param="grammar")


async def read_launch(upstream: Upstream, caller: Caller) -> Launch:
    """Replies state what `/props` leaves out. Nothing is forced or banned until the grammar is known."""

    async def reply_to(options: Json, *fields: str) -> list[Any]:
        body = {"model": caller.model, "prompt": "a", "n_predict": 1, "temperature": 0, "ignore_eos": False}
        reply = await upstream.post("/completion", body | options | {"response_fields": fields}, caller)
        with expected_shape():
            return list(map(reply.get, fields))

    stops, grammar = await reply_to({}, "generation_settings/stop", "generation_settings/grammar")
    with expected_shape():
        launch = Launch(stops=tuple(stops or ()), grammar=grammar or "")
    (bans,) = await reply_to(launch.unconstrained | {"ignore_eos": True}, "generation_settings/logit_bias")
    with expected_shape():
        end_tokens = sorted({ban["token"] for ban in bans or () if ban["bias"] is None})
    written = []
    for token in end_tokens:
        (text,) = await reply_to(launch.for_tokens(launch.unconstrained | {"logit_bias": [[token, _FORCE]]}), "content")
        written += [text] if text else []
    return replace(launch, end_tokens=frozenset(end_tokens), written_ends=tuple(written))
