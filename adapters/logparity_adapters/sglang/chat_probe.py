"""Finds out what SGLang's chat route takes and gives, and whether we can know the prompt that it would build."""

from dataclasses import dataclass, replace
from functools import partial

from logparity_adapters.client.reading import expected_shape
from logparity_adapters.common import probes
from logparity_adapters.sglang.chat_stream import ASK_FOR_IDS
from logparity_adapters.sglang.driver import SglangDriver
from logparity_adapters.sglang.parameters import PLAIN_CHAT_FIELDS, TOOL_CHAT_FIELDS
from logparity_contract import paths
from logparity_contract.caller import Caller
from logparity_contract.entries import Json
from logparity_contract.formats import MessageStyle, ReplyFormat
from logparity_contract.profile import Blanks, ChatRoute, PlainChat

# From this release on, a stream gives each token its own alternatives and bytes.
SOUND_STREAMS_SINCE = (0, 5, 21)
_BLANKS = Blanks(reply={"usage": None}, matched_field="matched_stop", ids_field="response_token_ids")


@dataclass(frozen=True, slots=True)
class ChatFindings:
    driver: SglangDriver
    route: ChatRoute
    plain_chat: PlainChat | None
    format: ReplyFormat
    blanks: Blanks = _BLANKS
    after_ids: PlainChat | None = None


async def probe_chat(
    driver: SglangDriver, settings: Json, release: tuple[int, ...], caller: Caller, *, tokenizes: bool
) -> ChatFindings:
    fields = {"model": caller.model, "messages": probes.CONVERSATION}
    short = fields | {"max_tokens": 1, "temperature": 0}
    asked = {"logprobs": True, "return_meta_info": True, "return_prompt_token_ids": True, **ASK_FOR_IDS}
    reply = await driver.upstream.try_post(paths.CHAT, short | asked, caller)
    if reply is None:
        return ChatFindings(
            driver, ChatRoute(gives_tokens=True, may_miss_stops=True), None, (await driver.find_format()).with_guesses
        )
    with expected_shape():
        choice, count = reply["choices"][0], reply["usage"]["prompt_tokens"]
        gives_ids = bool(choice.get("meta_info") and choice.get("prompt_token_ids"))
        blanks = replace(_BLANKS, message=dict.fromkeys(choice["message"].keys() - {"role", "content"}))
        ends_with_ids = bool((reply.get("sglext") or {}).get("output_ids"))
    whole = await _count(driver, fields, caller) if tokenizes else None
    closed = await _count(driver, fields | {"add_generation_prompt": False}, caller) if whole else None
    driver = replace(
        driver,
        chat_gives_ids=gives_ids,
        chat_takes_ids=gives_ids and await _takes_ids(driver, short, caller),
        tokenizes_chat=whole is not None,
        # A template may have no generation prompt, and then only the release tells.
        renders_as_given=closed is not None and (closed != whole or release >= (1, 0, 1)),
    )
    shown = await driver.find_format(partial(probes.rendering, driver, caller=caller) if whole else None)
    found = shown.with_guesses
    if whole is not None and not driver.renders_as_given and not await _template_fits(driver, fields, caller):
        driver = replace(driver, tokenizer=driver.tokenizer.with_template(None))

    # Without a parser, the server drops the entries of tokens that add no text.
    has_parser = bool(settings.get("reasoning_parser") or settings.get("tool_call_parser"))
    names_tokens = release >= SOUND_STREAMS_SINCE and not driver.vocabulary.dummy_space
    route = ChatRoute(
        may_miss_stops=True,  # it searches about as many tokens as the string usually takes
        gives_tokens=True,
        gives_values=gives_ids,
        streams_entries=has_parser and names_tokens and ends_with_ids and driver.tokenizes_chat,
        keeps_stop_entries=True,
        takes_ids=driver.chat_takes_ids,
    )
    after_ids = None
    if driver.tokenizes_chat and not _has_built_in_template(settings):
        after_ids = shown.chat_after_ids(PlainChat(fields=TOOL_CHAT_FIELDS), driver.vocabulary)
    if _needs_chat_route(driver, settings, found) or len((await driver.encode_chat(fields, caller)).ids) != count:
        may_misread = settings.get("reasoning_parser") and found.thought and driver.tokenizes_chat
        continuing = _continuing_chat(shown.format) if may_misread else None
        return ChatFindings(driver, route, continuing, found, blanks, after_ids)
    plain_chat = PlainChat(
        fields=PLAIN_CHAT_FIELDS,
        simple_only=not driver.tokenizes_chat,
        drops_first_space=driver.vocabulary.dummy_space and await _drops_first_space(driver, short, caller),
    )
    return ChatFindings(driver, route, plain_chat, found, blanks, after_ids)


def _continuing_chat(found: ReplyFormat) -> PlainChat:
    """The server's parser goes by the request, not the prompt, so it may take a continued answer for a thought."""
    return PlainChat(fields=PLAIN_CHAT_FIELDS, continues_only=True, style=MessageStyle(format=found))


async def _count(driver: SglangDriver, fields: Json, caller: Caller) -> int | None:
    reply = await driver.upstream.try_post(paths.TOKENIZE, fields, caller)
    with expected_shape():
        return None if reply is None else len(reply["tokens"])


async def _takes_ids(driver: SglangDriver, fields: Json, caller: Caller) -> bool:
    ids = (await driver.encode("a", caller)).ids
    reply = await driver.upstream.try_post(paths.CHAT, fields | {"input_ids": ids}, caller)
    with expected_shape():
        return reply is not None and reply["usage"]["prompt_tokens"] == len(ids)


async def _template_fits(driver: SglangDriver, fields: Json, caller: Caller) -> bool:
    own = await probes.unless_objected(driver.tokenizer.encode_chat(fields, caller))
    return own is not None and list(own.ids) == list((await driver.encode_chat(fields, caller)).ids)


async def _drops_first_space(driver: SglangDriver, fields: Json, caller: Caller) -> bool:
    spaced = (await driver.encode("a", caller, add_special_tokens=False)).ids[0]
    reply = await driver.upstream.try_post(paths.CHAT, fields | {"logit_bias": {str(spaced): 100}}, caller)
    with expected_shape():
        return reply is not None and not (reply["choices"][0]["message"]["content"] or "").startswith(" ")


def _needs_chat_route(driver: SglangDriver, settings: Json, found: ReplyFormat) -> bool:
    if settings.get("reasoning_parser"):  # it splits the text
        return True
    closing = found.thought.closing if found.thought else ""
    if any(driver.vocabulary.spell(token) in closing for token in driver.vocabulary.special):  # it may write them out
        return True
    if _has_built_in_template(settings):
        return True
    we_can_render = not settings.get("chat_template") and driver.tokenizer.template is not None
    return not (driver.tokenizes_chat or we_can_render)


def _has_built_in_template(settings: Json) -> bool:
    """Such a one brings stop strings of its own."""
    template = settings.get("chat_template")
    return bool(template) and not str(template).endswith(".jinja")
