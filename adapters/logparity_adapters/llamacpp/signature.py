"""Shows a llama.cpp that was launched anew, where nothing else shows its restart. No call takes a slot or its cache."""

from urllib.parse import urlencode

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.common.signature import prompt_signature
from logparity_adapters.llamacpp.driver import LlamacppDriver
from logparity_adapters.llamacpp.vocabulary import tokenize
from logparity_contract.caller import Caller
from logparity_contract.entries import Json

_REMEMBERED = 256


class Launches:
    """No route states the parser's flags, but each launch draws a marker of its own. Each replica counts once."""

    def __init__(self) -> None:
        self._count = 0
        self._markers: dict[str, None] = {}

    async def signature(self, driver: LlamacppDriver, caller: Caller) -> Json:
        async def encode(text: str, caller: Caller) -> list[int]:
            return await tokenize(driver.upstream, text, caller, add_special=True)

        props = await driver.upstream.get(f"/props?{urlencode({'model': caller.model})}", caller)
        with expected_shape():
            self._note(str(props.get("media_marker")))
            stated = {
                "defaults": props["default_generation_settings"],
                "chat template's source": props.get("chat_template"),
            }
        return await prompt_signature(encode, driver.render, caller) | stated | {"launch": self._count}

    def _note(self, marker: str) -> None:
        self._count += marker not in self._markers
        self._markers.pop(marker, None)
        self._markers[marker] = None
        if len(self._markers) > _REMEMBERED:
            del self._markers[next(iter(self._markers))]
