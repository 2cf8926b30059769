"""The served models: waits for the upstream, resolves names, and probes each model once."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from logparity_contract.backend import Backend, Caller, Card, Model
from logparity_contract.errors import ApiError, SetupError, Unsupported, quoted

Connect = Callable[[Caller], Awaitable[Backend]]

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_NAMES_SHOWN = 10
_ADMISSION_SECONDS, _KEYS_REMEMBERED = 30, 1024
_log = logging.getLogger("logparity")


class Catalog:
    def __init__(
        self,
        connect: Connect,
        *,
        default_model: str | None = None,
        probe_authorization: str | None = None,
        on_probed: Callable[[str, Model], None] = lambda name, model: None,
    ) -> None:
        self.waiting_for: str | None = "The upstream is being probed."
        self._connect = connect
        self._default_model = default_model
        self._probe_authorization = probe_authorization
        self._on_probed = on_probed
        self._backend: Backend | None = None
        self._cards: list[Card] = []
        self._models: dict[str, Model] = {}
        self._admitted: dict[str | None, float] = {}
        self._probing = asyncio.Lock()

    @property
    def backend(self) -> Backend:
        """Known once any name has been resolved."""
        assert self._backend is not None
        return self._backend

    async def start(self) -> None:
        """Return once the default model is probed. Only a fault that waiting cannot mend is raised."""
        pause = _FIRST_PAUSE
        while True:
            try:
                await self._find(None, Caller(self._probe_authorization))
                break
            except SetupError:
                raise
            except ApiError as error:
                if error.denied and self._probe_authorization:
                    raise SetupError("The upstream refused the key in --upstream-api-key.") from error
                if error.denied:
                    _log.info("The upstream wants a key, so the first request that has one will probe it.")
                    break
                if isinstance(error, Unsupported):  # such as an embedding model, first among several
                    _log.warning("The default model cannot be probed: %r", error.message)
                    break
                if error.code == "model_not_found":
                    raise SetupError(f"{error.message} Check --model.") from error
                if error.message != self.waiting_for:
                    _log.info("Waiting for the upstream: %r", error.message)
                self.waiting_for = error.message
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        self.waiting_for = None

    async def model(self, name: str | None, caller: Caller) -> Model:
        """The model of that name, or the default one. `caller.model` becomes the name that the upstream knows."""
        await self.admit(caller)
        return await self._find(name, caller)

    async def cards(self, caller: Caller) -> list[Card]:
        self.require_ready()
        return await self._refresh(caller)

    def probed(self, card: Card) -> Model | None:
        return self._models.get(card.base)

    def require_ready(self) -> None:
        if self.waiting_for is not None:
            raise ApiError(503, f"Not ready yet. {self.waiting_for}", code="not_ready")

    async def admit(self, caller: Caller) -> None:
        """Raise unless the upstream takes the caller's key. Many answers need no other upstream call."""
        if self._admitted.get(caller.authorization, 0) < time.monotonic():
            await self.cards(caller)
            await self.backend.check_key(caller)
            if len(self._admitted) >= _KEYS_REMEMBERED:
                self._admitted.clear()
            self._admitted[caller.authorization] = time.monotonic() + _ADMISSION_SECONDS

    async def card(self, name: str | None, caller: Caller) -> Card:
        name = name or self._default_model
        card = self._resolve(name)
        if card is None:  # models and adapters come and go
            await self._refresh(caller)
            card = self._resolve(name)
        if card is None:
            served = ", ".join(quoted(card.name) for card in self._cards[:_NAMES_SHOWN])
            problem = f"The model {quoted(name or '')} is not served; the upstream has {served}."
            raise ApiError(404, problem, param="model", code="model_not_found")
        return card

    async def _find(self, name: str | None, caller: Caller) -> Model:
        card = await self.card(name, caller)
        caller.model = card.name
        return self._models.get(card.base) or await self._probe(card, caller)

    def _resolve(self, name: str | None) -> Card | None:
        if not self._cards:
            return None
        return self._cards[0] if name is None else self.backend.resolve(name, self._cards)

    async def _refresh(self, caller: Caller) -> list[Card]:
        if self._backend is None:
            backend = await self._connect(Caller(self._probe_authorization or caller.authorization))
            self._backend = self._backend or backend
        cards = await self._backend.cards(caller)
        if not cards:
            raise ApiError(503, "The upstream lists no model yet.", code="not_ready")
        self._cards = cards
        return cards

    async def _probe(self, card: Card, caller: Caller) -> Model:
        async with self._probing:
            if card.base not in self._models:
                base = next((other for other in self._cards if other.name == card.base), card)
                prober = Caller(self._probe_authorization or caller.authorization, base.name, probing=True)
                self._models[card.base] = await self.backend.probe(base, prober)
                self._on_probed(base.name, self._models[card.base])
            return self._models[card.base]
