"""Makes a turn's prompt: the stored ids and what follows them, or else the template's own, with the reason (J2, J3)."""

import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import orjson

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.entries import Json
from logparity_contract.errors import ApiError
from logparity_contract.formats import REASONING_FIELDS
from logparity_contract.profile import Profile
from logparity_contract.prompt import Prompt
from logparity_contract.requests import text_of
from logparity_contract.sampling import asks_for_tool_grammar
from logparity_proxy.config import History
from logparity_proxy.generation import prompts
from logparity_proxy.planning.plan import Plan, Strategy
from logparity_proxy.trajectories import splicing
from logparity_proxy.trajectories.history import Place, digest
from logparity_proxy.trajectories.records import Reason, Reply, lineage, thought_of, tokens_of, unpacked

_TAG = re.compile(r"<[^<>\s]+>")
_SETTINGS = ("tools", "chat_template", "chat_template_kwargs", "reasoning_effort", "documents")
_TELLING_CHARACTERS = 32  # of a message, by which its end is found in a rendering


def for_ids(profile: Profile, fields: Mapping[str, Any]) -> Profile:
    """Chat takes the token route, unless it needs a grammar that only the server's chat route can write."""
    route = profile.routes.chat_after_ids
    if route is None:
        return profile
    is_open = route.binds_replies or not asks_for_tool_grammar(fields)
    return replace(profile, routes=replace(profile.routes, plain_chat=route if is_open else None))


class TurnPrompter:
    """For one request. Its attributes say how the prompt came about."""

    def __init__(
        self, place: Place, replies: Mapping[int, Reply], history: History, fields: Json, caller: Caller
    ) -> None:
        self.reason = place.reason
        self.rendered = (0, 0)
        self.settings = digest(orjson.dumps([fields.get(name) for name in _SETTINGS], option=orjson.OPT_SORT_KEYS))
        self._place = place
        self._replies = replies
        self._history = history
        self._fields = fields
        self._caller = caller

    def routes(self, profile: Profile) -> Profile:
        return for_ids(profile, self._fields)

    async def prompt(self, plan: Plan, model: Model) -> tuple[Plan, list[Prompt]]:
        await prompts.check_messages(plan.fields["messages"], model, self._caller)
        if (route := model.profile.routes.chat_after_ids) is not None and route.words_are_thought:
            plan = _with_each_message(plan, _with_thought_as_words)
        plan, prompt = await self._render(plan, model)
        self.rendered = _up_to_last_message(prompt.text, plan.fields["messages"])
        if self.reason is None:
            continued = await self._continued(prompt, plan.fields, model)
            if isinstance(continued, Reason):
                self.reason = continued
            elif _takes_ids(plan, model.profile):  # otherwise the recording sees whether the server's ids are ours
                prompt = continued
        prompts.check_fit(prompt.ids, plan.fields.get("max_tokens", 1), model, "messages")
        if plan.strategy is Strategy.TOKENS:
            return plan, [prompt]
        if _takes_ids(plan, model.profile):
            plan = plan._replace(fields={**plan.fields, "input_ids": prompt.ids})
        return plan, []

    async def _render(self, plan: Plan, model: Model) -> tuple[Plan, Prompt]:
        """A malformed call comes back as text with its tags, which some templates refuse. That must end no episode."""
        try:
            return plan, await model.driver.encode_chat(plan.fields, self._caller)
        except ApiError as error:
            plain = _with_each_message(plan, _without_tags)
            if error.is_inconclusive or plain.fields == plan.fields:
                raise
        return plain, await model.driver.encode_chat(plain.fields, self._caller)

    async def _continued(self, rendered: Prompt, fields: Mapping[str, Any], model: Model) -> Prompt | Reason:
        assert self._place.parent is not None
        parent, vocabulary = self._replies[self._place.parent], model.vocabulary
        if (parent.model, parent.vocabulary) != (self._caller.model, vocabulary.digest):
            return Reason.MODEL_CHANGED
        own = unpacked(tokens_of(parent, self._replies))
        if rendered.ids[: len(own)] == own:
            return rendered
        if (rest := splicing.after_same_text(own, rendered.ids, vocabulary)) is not None:
            return Prompt([*own, *rest], rendered.text)
        if (reason := self._other_than_spelling(parent, rendered.text)) is not None:
            return reason
        if messages := splicing.with_marks(fields["messages"], parent.position, rendered.text[parent.rendered[0] :]):
            marked = await model.driver.encode_chat({**fields, "messages": messages}, self._caller)
            end_token = own[-1] if parent.end_token and own[-1] in model.end_tokens else None
            rest = splicing.after_marked_turn(rendered.ids, marked.ids, end_token, model)
        return Reason.TEMPLATE if rest is None else Prompt.from_ids([*own, *rest], vocabulary)

    def _other_than_spelling(self, parent: Reply, text: str) -> Reason | None:
        """What else sets the rendering apart from the stored ids than how it spells the model's turns."""
        if parent.settings != self.settings:
            return Reason.SETTINGS_CHANGED
        if self._history == "sampled":
            return None
        end = len(text)
        for reply in lineage(self._place.parent, self._replies):
            if (end := text.rfind(reply.thought, min(reply.rendered[0], end), end)) < 0:
                return Reason.THOUGHTS_DROPPED
            if reply.reason is not None:  # the segment began there
                break
        length, checksum = parent.rendered
        return None if _checksum(text[:length]) == checksum else Reason.TEMPLATE


class StoredPrompter:
    """For a reply that is given again."""

    def __init__(self, ids: Sequence[int], fields: Json) -> None:
        self._ids = ids
        self._fields = fields

    def routes(self, profile: Profile) -> Profile:
        return for_ids(profile, self._fields)

    async def prompt(self, plan: Plan, model: Model) -> tuple[Plan, list[Prompt]]:
        return plan, [Prompt.from_ids(self._ids, model.vocabulary)] if plan.strategy is Strategy.TOKENS else []


def _with_each_message(plan: Plan, change: Callable[[Json], Json]) -> Plan:
    return plan._replace(fields={**plan.fields, "messages": list(map(change, plan.fields["messages"]))})


def _without_tags(message: Json) -> Json:
    names = ("content", *REASONING_FIELDS) if message["role"] == "assistant" else ()
    return message | {name: _TAG.sub("", message[name]) for name in names if isinstance(message.get(name), str)}


def _with_thought_as_words(message: Json) -> Json:
    if not (message.get("tool_calls") and (thought := thought_of(message))):
        return message
    others = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
    return others | {"content": f"{thought}\n{text_of(message)}".rstrip()}


def _takes_ids(plan: Plan, profile: Profile) -> bool:
    if plan.strategy is Strategy.TOKENS:
        return profile.routes.chat_after_ids is not None
    return profile.routes.chat is not None and profile.routes.chat.takes_ids


def _up_to_last_message(text: str, messages: Sequence[Json]) -> tuple[int, int]:
    """What follows opens the model's turn, which a template may spell in another way once it is history."""
    said = (text_of(message) for message in reversed(messages) if message["role"] != "assistant")
    ending = next(said, "").strip()[-_TELLING_CHARACTERS:]
    length = max(0, text.rfind(ending)) if ending else 0
    return length, _checksum(text[:length])


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode())
