"""Writes a result of `/generate`: the server's own fields, where it is SGLang, with our entries."""

import os
import statistics
from collections.abc import Sequence
from dataclasses import replace

from logparity_contract.entries import Chunk, Entry, Json, add_fields
from logparity_proxy.generation.pipeline import Prepared
from logparity_proxy.repairs.chosen import ChosenValues
from logparity_proxy.routes.closing import inexact_field
from logparity_proxy.routes.meta_info import Rows
from logparity_proxy.routes.sglang.request import GenerateRequest


class Result:
    """Follows one choice. It shows all that it has been given, or with `take` only what is new."""

    def __init__(self, native: GenerateRequest, prepared: Prepared) -> None:
        self._native = native
        self._prepared = prepared
        spell = prepared.model.vocabulary.spell
        self._rows = Rows(spell if native.return_text_in_logprobs else lambda _token: None)
        self._chosen = ChosenValues(
            native.chosen, prepared.plan, prepared.model, prepared.caller, prepared.have_weights_changed
        )
        given = (native.model_extra or {}).get("rid")
        self._meta: Json = {"id": given if isinstance(given, str) else os.urandom(16).hex()}
        self._fields: Json = {}
        self._text, self._count = "", 0
        self._entries: dict[str, list[Entry]] = {"input": [], "output": []}
        self._of_chosen: dict[str, list[Entry]] = {"input": [], "output": []}

    async def add(self, chunk: Chunk) -> None:
        if chunk.prompt_ids is not None:
            self._meta["prompt_tokens"] = len(chunk.prompt_ids)
            scored = (chunk.prompt_entries or [])[self._native.first_listed :]
            self._entries["input"] = _first_without_value(self._as_asked(scored))
            self._of_chosen["input"] = await self._chosen.in_prompt(chunk.prompt_ids, len(self._entries["input"]))
        self._text += chunk.text if chunk.message is None else chunk.message.get("content") or ""
        self._of_chosen["output"] += await self._chosen.at(chunk)
        self._entries["output"] += self._as_asked(chunk.entries)
        self._count += len(chunk.entries)
        add_fields(self._fields, chunk.reply_fields if "meta_info" in chunk.choice_fields else {})
        given = chunk.choice_fields.get("meta_info", {})
        self._meta |= given | {"completion_tokens": self._count, "finish_reason": _ending(chunk, given)}
        if chunk.finish:
            self._meta |= {name: chunk.usage[name] for name in ("prompt_tokens", "completion_tokens")}

    def _as_asked(self, entries: list[Entry]) -> list[Entry]:
        """Without the alternatives that were listed only to check the chosen ids' values."""
        native = self._native
        return (
            [replace(entry, top=entry.top[: native.top_logprobs_num]) for entry in entries]
            if native.chosen
            else entries
        )

    def show(self) -> Json:
        native, prepared, caller = self._native, self._prepared, self._prepared.caller
        meta = dict(self._meta)
        if caller.weights is not None or prepared.names_weights:
            meta["weight_version"] = caller.weights
        if "normalized_prompt_logprob" in meta:
            scored = [entry.logprob for entry in self._entries["input"] if entry.logprob is not None]
            meta["normalized_prompt_logprob"] = statistics.fmean(scored) if scored else None
        for side, entries in self._entries.items() if native.return_logprob else ():
            meta |= self._rows.of_side(side, entries, has_alternatives=bool(native.top_logprobs_num))
            meta["output_token_logprobs_length"] = self._count
            if native.chosen:
                meta[f"{side}_token_ids_logprobs"] = self._rows.lists(self._of_chosen[side])
        ids = (
            {"output_ids": [entry.id for entry in self._entries["output"]]} if prepared.request.return_token_ids else {}
        )
        return self._fields | {"text": self._text, **ids, "meta_info": meta} | inexact_field(caller)

    def take(self) -> Json:
        shown = self.show()
        self._text, self._entries["output"], self._of_chosen["output"] = "", [], []
        return shown


def _first_without_value(listed: Sequence[Entry]) -> list[Entry]:
    return [Entry(listed[0].id), *listed[1:]] if listed else []


def _ending(chunk: Chunk, meta: Json) -> Json | None:
    """The server's own, unless the proxy has ended the text."""
    if chunk.finish is None:
        return None
    if isinstance(given := meta.get("finish_reason"), dict) and given["type"] == chunk.finish:
        return given
    if chunk.finish == "length":
        return {"type": "length", "length": chunk.usage["completion_tokens"]}
    named = chunk.choice_fields.get("matched_stop") or chunk.choice_fields.get("stop_reason")
    matched = chunk.entries[-1].id if chunk.end_token and chunk.entries else named
    return {"type": chunk.finish, "matched": matched}
