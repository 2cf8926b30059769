"""Shows a llama.cpp that was launched in another way, where nothing else shows its restart."""

from urllib.parse import urlencode

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.common.probes import QUESTION
from logparity_adapters.common.signature import prompt_signature
from logparity_adapters.llamacpp.driver import LlamacppDriver
from logparity_adapters.llamacpp.launch import VERBOSE
from logparity_adapters.llamacpp.vocabulary import tokenize
from logparity_contract import paths
from logparity_contract.backend import Caller
from logparity_contract.entries import Json

_FIXED_MARKER = "<__media__>"
_PARSER = ("chat_format", "reasoning_format")
_DEFAULTS = ("stop", "grammar", "logit_bias", "max_tokens")
_LAUNCHES_REMEMBERED = 64


class Signature:
    def __init__(self, driver: LlamacppDriver) -> None:
        self._driver = driver
        self._by_launch: dict[str, Json] = {}

    async def __call__(self, caller: Caller) -> Json:
        upstream = self._driver.upstream
        props = await upstream.get(f"/props?{urlencode({'model': caller.model})}", caller)
        with expected_shape():
            stated = {"defaults": props["default_generation_settings"], "template": props.get("chat_template")}
            # It is drawn at each launch. So the one call that takes a slot, and its cache, is made once for each.
            marker = props.get("media_marker") or _FIXED_MARKER
        if marker == _FIXED_MARKER or marker not in self._by_launch:
            if len(self._by_launch) >= _LAUNCHES_REMEMBERED:
                self._by_launch.clear()
            self._by_launch[marker] = await self._from_a_reply(caller)

        async def encode(text: str, caller: Caller) -> list[int]:
            return await tokenize(upstream, text, caller, add_special=True)

        return await prompt_signature(encode, self._driver.render, caller) | stated | self._by_launch[marker]

    async def _from_a_reply(self, caller: Caller) -> Json:
        body = {"model": caller.model, "messages": QUESTION, "max_tokens": 1, "temperature": 0, "ignore_eos": False}
        reply = await self._driver.upstream.try_post(paths.CHAT, body | {"verbose": True}, caller) or {}
        with expected_shape():
            settings = reply.get(VERBOSE, {}).get("generation_settings", {})
            return {"parser": list(map(settings.get, _PARSER)), "launch": list(map(settings.get, _DEFAULTS))}
