"""What is known of one run of the upstream: its adapter, its names, their probed models, and the keys it takes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from logparity_contract.backend import Backend, Caller, Card, Lifetime, Model
from logparity_contract.errors import ApiError, quoted

_NAMES_SHOWN = 10
_ADMISSION_SECONDS, _KEYS_REMEMBERED = 30, 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class Source:
    connect: Callable[[Caller], Awaitable[Backend]]
    default_model: str | None
    probe_authorization: str | None
    on_probed: Callable[[str, Model], None]
    on_forgotten: Callable[[str], None]  # given the cause


class Directory:
    def __init__(self, source: Source) -> None:
        self.lifetime = Lifetime()
        self.backend: Backend | None = None
        self.models: dict[str, Model] = {}
        self._source = source
        self._cards: list[Card] = []
        self._admitted: dict[str | None, float] = {}
        self._checks: dict[str | None, asyncio.Task[None]] = {}
        self._probing = asyncio.Lock()

    async def admit(self, authorization: str | None) -> None:
        """Raise unless the upstream takes the key. Many answers need no other upstream call."""
        if self._admitted.get(authorization, 0) >= time.monotonic():
            return
        if authorization not in self._checks:  # requests that come together share one check
            check = self._checks[authorization] = asyncio.create_task(self._check_key(authorization))
            check.add_done_callback(lambda done: done.cancelled() or done.exception())  # they may all have left
        await asyncio.shield(self._checks[authorization])

    async def model(self, name: str | None, caller: Caller) -> Model:
        card = await self.card(name, caller)
        caller.model = card.name
        return self.models.get(card.base) or await self._probe(card, caller)

    async def card(self, name: str | None, caller: Caller) -> Card:
        name = name or self._source.default_model
        card = self._resolve(name)
        if card is None:  # models and adapters come and go
            await self.refresh(caller)
            card = self._resolve(name)
        if card is None:
            served = ", ".join(quoted(card.name) for card in self._cards[:_NAMES_SHOWN])
            problem = f"The model {quoted(name or '')} is not served; the upstream has {served}."
            raise ApiError(404, problem, param="model", code="model_not_found")
        return card

    async def refresh(self, caller: Caller) -> list[Card]:
        if self.backend is None:
            backend = await self._source.connect(self._prober(caller))
            self.backend = self.backend or backend
        cards = await self.backend.cards(caller)
        if not cards:
            raise ApiError(503, "The upstream lists no model yet.", code="not_ready")
        listed = {card.name: card.fingerprint for card in cards}
        for known in self._cards:
            if listed.get(known.name) != known.fingerprint and known.name in self.models:
                del self.models[known.name]
                self._source.on_forgotten("model_changed")
        self._cards = cards
        return cards

    def forget_models(self) -> None:
        self.models, self._cards = {}, []

    async def _check_key(self, authorization: str | None) -> None:
        try:
            caller = Caller(authorization, lifetime=self.lifetime)
            await self.refresh(caller)
            assert self.backend is not None
            await self.backend.check_key(caller)
            if len(self._admitted) >= _KEYS_REMEMBERED:
                self._admitted.clear()
            self._admitted[authorization] = time.monotonic() + _ADMISSION_SECONDS
        finally:
            del self._checks[authorization]

    def _resolve(self, name: str | None) -> Card | None:
        if self.backend is None or not self._cards:
            return None
        return self._cards[0] if name is None else self.backend.resolve(name, self._cards)

    async def _probe(self, card: Card, caller: Caller) -> Model:
        assert self.backend is not None
        async with self._probing:
            models = self.models  # what is forgotten meanwhile must stay so
            if card.base not in models:
                base = next((other for other in self._cards if other.name == card.base), card)
                model = await self.backend.probe(base, self._prober(caller, base.name))
                self._source.on_probed(base.name, model)
                models[card.base] = model
            return models[card.base]

    def _prober(self, caller: Caller, model: str = "") -> Caller:
        authorization = self._source.probe_authorization or caller.authorization
        return Caller(authorization, model, probing=True, lifetime=self.lifetime)
