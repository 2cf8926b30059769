"""What the server's flags add to every request, and how a request is kept clear of that."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlencode

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.client.upstream import Upstream
from logparity_adapters.common.probes import PROBE_TEXT, unless_objected
from logparity_adapters.llamacpp.parameters import BUDGET_FIELDS
from logparity_contract import paths
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.errors import Unsupported
from logparity_contract.sampling import GRAMMAR_FIELDS

# An empty list of stops means the launch's, so a request without any names one that no text holds.
_NEVER = "\U0010ffff\U0010ffff"
# No field clears a default grammar, but this makes it wait for a word that never comes.
_SLEEPING_GRAMMAR = {"grammar_lazy": True, "grammar_triggers": [{"type": 1, "value": _NEVER}]}
VERBOSE = "__verbose"
_FORCE = 1000
_KNOWN_SAMPLERS = ("penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature")
_ODD_SCALE = 0.000123
_LAST_RESORT = -1e6  # a bias with which a token is picked only where no other is allowed


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    end_tokens: frozenset[int] = frozenset()
    stops: tuple[str, ...] = ()  # --reverse-prompt
    grammar: str = ""  # --grammar or --json-schema
    ignores_ends: bool = False  # --ignore-eos
    bias: tuple[tuple[int, float | bool], ...] = ()  # --logit-bias, which that of a request replaces
    guards_grammars: bool = False  # newer builds turn down a request that bans an end token under a grammar
    written_ends: tuple[str, ...] = ()  # under --special, the end tokens' texts, which would be part of a message
    has_budget: bool | None = None  # --reasoning-budget
    is_verbose: bool = False  # --verbose, under which a reply has the token route's as `__verbose`
    mixes_adapters: bool = False  # whether a cached prompt is reused under other scales of its LoRA adapters

    @property
    def defaults(self) -> Json:
        """As fields, so that plans take them into account. Requests then say in full what they want."""
        stated = {"stop": list(self.stops), "grammar": self.grammar, "ignore_eos": self.ignores_ends}
        return {name: value for name, value in stated.items() if value}

    @property
    def unconstrained(self) -> Json:
        """For the token route."""
        return _SLEEPING_GRAMMAR if self.grammar else {}

    @property
    def uncached(self) -> Json:
        return {"cache_prompt": False} if self.mixes_adapters else {}

    def for_tokens(self, body: Json) -> Json:
        body = self.let_grammar_end({"ignore_eos": False, **body, "stop": body.get("stop") or [_NEVER]})
        if body.get("grammar") == self.grammar:  # the server adds it, unless the request has another
            del body["grammar"]
        if self.ignores_ends and not body["ignore_eos"]:  # newer builds keep their bans, unless a bias replaces them
            body.setdefault("logit_bias", list(self.bias))
        return body | self.uncached

    def for_chat(self, body: Json) -> Json:
        return self.for_tokens(body | {"stop": [*body.get("stop", ()), *self.written_ends]})

    def let_grammar_end(self, body: Json) -> Json:
        """`ignore_eos` bans the end tokens, which would end the server where a grammar allows no others."""
        said = self.said_in(body)
        if not (said.get("ignore_eos") and _has_grammar(said, on_chat_route="messages" in body)):
            return body
        if not self.end_tokens:
            problem = "ignore_eos with a grammar can end the backend until its end tokens are known"
            raise Unsupported(Clause.F1, problem, "Set ignore_eos to false", param="ignore_eos")
        bias, ends = body.get("logit_bias"), dict.fromkeys(sorted(self.end_tokens), _LAST_RESORT)
        if isinstance(bias, dict):
            bias = bias | {str(token): value for token, value in ends.items()}
        else:
            bias = [*(bias if isinstance(bias, list) else self.bias), *ends.items()]
        return body | {"ignore_eos": False, "logit_bias": bias}

    def said_in(self, body: Json) -> Json:
        """With the launch's fields where the request's are empty. An empty schema is a grammar all the same."""
        return self.defaults | {name: value for name, value in body.items() if value not in (None, "", [])}

    def has_grammar(self, body: Json) -> bool:
        """On the token route: the body's, or the launch's."""
        return _has_grammar(self.said_in(body), on_chat_route=False)

    def check_grammar(self, fields: Mapping[str, Any], *, on_chat_route: bool) -> None:
        """The server ends when a grammar allows only tokens that something else forbids."""
        if fields.get("min_tokens") and _has_grammar(fields, on_chat_route=on_chat_route):
            problem = "The backend cannot honour min_tokens together with a grammar"
            raise Unsupported(Clause.F1, problem, "Set min_tokens to 0", param="min_tokens")
        has_budget = self.has_budget or not BUDGET_FIELDS.isdisjoint(fields)
        if on_chat_route and has_budget and "grammar" in fields:
            problem = "The backend cannot honour a reasoning budget together with a grammar"
            raise Unsupported(Clause.F1, problem, "Use response_format", param="grammar")


def _has_grammar(fields: Mapping[str, Any], *, on_chat_route: bool) -> bool:
    binds_tools = on_chat_route and "tools" in fields and fields.get("tool_choice") != "none"
    return binds_tools or not GRAMMAR_FIELDS.isdisjoint(fields)


def own_samplers(stated: Json, launch: Launch) -> tuple[str, ...]:
    """Those that are on, apart from OpenAI's. One that is not known here counts as on."""
    are_on = {
        "typical": stated.get("typical_p", 1) < 1,
        "top_n_sigma": stated.get("top_n_sigma", 0) > 0,
        "xtc": stated.get("xtc_probability", 0) > 0,
        "dry": stated.get("dry_multiplier", 0) != 0,
        "dynatemp": stated.get("dynatemp_range", 0) > 0,
        "mirostat": stated.get("mirostat", 0) != 0,
        "logit_bias": bool(launch.bias),
        "reasoning_budget": launch.has_budget is not False,
    }
    unknown = [name for name in stated["samplers"] if name not in _KNOWN_SAMPLERS]
    return (*(name for name, is_on in are_on.items() if is_on), *unknown)


async def read_launch(upstream: Upstream, likely_ends: Collection[int], caller: Caller) -> Launch:
    """Replies state what `/props` leaves out. Nothing is forced or banned until the grammar is known."""

    async def reply_to(options: Json, *fields: str) -> list[Any]:
        body = {"model": caller.model, "prompt": "a", "n_predict": 1, "temperature": 0, "ignore_eos": False}
        reply = await upstream.post("/completion", body | options | {"response_fields": fields}, caller)
        with expected_shape():
            return list(map(reply.get, fields))

    settings = (f"generation_settings/{name}" for name in ("stop", "grammar", "logit_bias"))
    stops, grammar, biases = await reply_to({}, *settings)
    with expected_shape():
        launch = Launch(stops=tuple(stops or ()), grammar=grammar or "")
        bias = [(item["token"], False if item["bias"] is None else item["bias"]) for item in biases or ()]
    # Newer builds ban nothing under a grammar. Then only the likely tokens are tried.
    banning = reply_to(launch.unconstrained | {"ignore_eos": True}, "generation_settings/logit_bias")
    listed = await unless_objected(banning)
    with expected_shape():
        tried = likely_ends if listed is None else {ban["token"] for ban in listed[0] or () if ban["bias"] is None}
    end_tokens, written = [], []
    for token in sorted(tried):
        forcing = launch.for_tokens(launch.unconstrained | {"logit_bias": [[token, _FORCE]]})
        text, ending = await reply_to(forcing, "content", "stop_type")
        if ending == "eos":  # a launch may ban other tokens too
            end_tokens.append(token)
            written += [text] if text else []
    unguarded = await unless_objected(reply_to({"grammar": "root ::= .+", "ignore_eos": True}, "stop_type"))
    launch = replace(
        launch,
        end_tokens=frozenset(end_tokens),
        written_ends=tuple(written),
        bias=tuple((token, value) for token, value in bias if token not in end_tokens),
        guards_grammars=unguarded is None,
    )
    plain = {"model": caller.model, "prompt": "a", "max_tokens": 1, "temperature": 0} | launch.unconstrained
    reply = await upstream.try_post(paths.COMPLETIONS, launch.for_tokens(plain), caller)
    return replace(
        launch, is_verbose=VERBOSE in (reply or ()), mixes_adapters=await _mixes_adapters(upstream, launch, caller)
    )


async def _mixes_adapters(upstream: Upstream, launch: Launch, caller: Caller) -> bool:
    """One prompt is read at a scale that nobody uses, and then at the launch's."""
    if not await upstream.find(f"/lora-adapters?{urlencode({'model': caller.model})}", caller):
        return False
    body = {"model": caller.model, "prompt": PROBE_TEXT, "n_predict": 1, "id_slot": 0, "response_fields": ["timings"]}
    body = launch.for_tokens(body | launch.unconstrained)
    await upstream.post("/completion", body | {"lora": [{"id": 0, "scale": _ODD_SCALE}]}, caller)
    reply = await upstream.post("/completion", body, caller)
    await upstream.post("/completion", body | {"cache_prompt": False}, caller)  # so that no other request meets it
    with expected_shape():
        return bool(reply["timings"].get("cache_n", True))
