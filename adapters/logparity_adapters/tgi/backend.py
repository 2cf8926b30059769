"""Recognises TGI, and probes for the launch flags that `/info` leaves out."""

import re
from collections.abc import Sequence

from logparity_adapters.client.reading import expected_shape, token_ids
from logparity_adapters.common import probes
from logparity_adapters.common.server import CHAT_PATH, UNIMPLEMENTED_FIELDS, VENDOR_STEERING_FIELDS, ServerBackend
from logparity_adapters.tgi import parameters
from logparity_adapters.tgi.model import Dialect, TgiModel
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract.backend import Caller, Model, ModelInfo
from logparity_contract.errors import ApiError
from logparity_contract.influences import GRAMMAR_FIELDS, NEUTRAL_SAMPLING, TOOL_FIELDS, Influence, View
from logparity_contract.profile import MAX_ALTERNATIVES, ChatRoute, PlainChat, Profile, Scoring

_FAULTS = {
    **dict.fromkeys(("V1", "V3"), "values change with temperature, top_p, top_k, penalties and grammar"),
    "V2": "top_p and top_k shorten the list",
    "T1": "there are no bytes",
    "T2": "pieces of a character are spelled U+FFFD",
    "T3": "its OpenAI routes give no ids",
    "T4": "a start token in the text is added again",
    "C1": "entries have no bytes",
    "C2": "the end token and the stop string have entries",
    "C4": "n is ignored",
    "C5": "prompt_logprobs is ignored",
    "L1": "completions have no logprobs",
    "L2": "completions have no logprobs",
    "L3": "echo is ignored",
    "L4": "ids are refused",
    "L5": "there are no offsets",
    **dict.fromkeys(("B1", "B2"), "logit_bias is refused or ignored; emulated at temperature 0"),
    "B3": "its tokenizer route has another shape",
    "F1": "n, echo and others are dropped",
    "F4": "errors have other shapes",
    "F5": "top_p 1 is refused, presence_penalty 0 is a heavy penalty, and finish reasons are its own",
}
_UNSPELLABLE = "tokens after a prefix that no text gives"
_FLAGS = f"--max-top-n-tokens {MAX_ALTERNATIVES} --enable-prefill-logprobs"
_ABSURD = 2**31


class Tgi(ServerBackend):
    def resolve(self, name: str, served: Sequence[ModelInfo]) -> ModelInfo | None:
        return served[0] if name == "tgi" else super().resolve(name, served)

    async def list_models(self, caller: Caller) -> list[ModelInfo]:
        launch = await self.upstream.get("/info", caller)
        with expected_shape():
            name = launch["model_id"]
        return [ModelInfo(name, name, {"id": name, "object": "model", "created": 0, "owned_by": "tgi"})]

    async def check_key(self, caller: Caller) -> None:
        await self._encode("a", caller)

    async def probe(self, info: ModelInfo, caller: Caller) -> Model:
        launch = await self.upstream.get("/info", caller)
        with expected_shape():
            release = tuple(map(int, re.findall(r"\d+", launch["version"])[:2]))
            total, inputs = launch["max_total_tokens"], launch.get("max_input_tokens") or launch["max_input_length"]
        tokenizer, files = await Tokenizer.load(self.tokenizer_sources(info.name))
        await tokenizer.match(self._encode, caller)
        tokenizer.resize(files.model_config().get("vocab_size") or tokenizer.vocabulary.size)
        dialect = Dialect(total_tokens=total, has_rounds=release >= (3, 0), tokenizes_chat=release >= (2, 3))
        model = TgiModel(self.upstream, tokenizer, dialect)
        listed_ends = (files.generation_config() or {}).get("eos_token_id")
        own_end = tokenizer.vocabulary.find((tokenizer.info["eos_token"] or "").encode())
        model.end_tokens = frozenset(
            listed_ends if isinstance(listed_ends, list) else [] if own_end is None else [own_end]
        )
        await self._probe_lists(model, caller)
        dialect.prefills = True
        dialect.prefills = bool(await model.prefill((await model.encode(probes.PROBE_TEXT, caller)).ids, caller))

        limit = _UNSPELLABLE if dialect.prefills else f"tokens outside the top {dialect.listed_at_most}"
        ignored = UNIMPLEMENTED_FIELDS | VENDOR_STEERING_FIELDS | parameters.NATIVE_FIELDS
        ignored |= GRAMMAR_FIELDS - {"response_format", "grammar"}
        ignored |= {"min_p", "ignore_eos", "reasoning_effort", "chat_template_kwargs", "add_generation_prompt"}
        own_chat = ChatRoute(
            streams_entries=False, gives_tokens=False, ignored_fields=frozenset({"top_k", "repetition_penalty"})
        )
        remedy = "Start the proxy with --scorer"
        if not dialect.prefills or dialect.listed_at_most < MAX_ALTERNATIVES:
            remedy += f", or launch TGI with {_FLAGS if dialect.has_rounds else _FLAGS.rpartition(' ')[0]}"
        clauses = ("V2", "V3", "C1", "C5", "L1", "L3", "B1", "S1")
        model.profile = Profile(
            backend="tgi",
            version=launch["version"],
            context_length=total,
            views=(View(Influence.ALL) if dialect.lists_processed else View(unsure=Influence.ALL),),
            scoring=Scoring(reuses_prefix=release >= (2, 3), steps=True, limit=limit, longest=inputs + 1),
            max_alternatives=dialect.listed_at_most,
            applies_bias=False,
            applies_penalties=False,
            relays=False,
            clamps_temperature=False,
            chat_route=own_chat if dialect.tokenizes_chat else None,
            plain_chat=await self._probe_chat(model, caller),
            chat_defaults=NEUTRAL_SAMPLING,
            completion_defaults=NEUTRAL_SAMPLING,
            ignored_fields=ignored | (frozenset() if dialect.tokenizes_chat else TOOL_FIELDS),
            faults=_FAULTS,
            limits={"V2": _UNSPELLABLE, "L4": "ids that no text gives"}
            | dict.fromkeys(("L3", "C5", "B1", "S1"), limit),
            remedies=dict.fromkeys(clauses, remedy),
        )
        return model

    async def _encode(self, text: str, caller: Caller) -> list[int]:
        reply = await self.upstream.post("/tokenize", {"inputs": text}, caller)
        with expected_shape():
            return token_ids([token["id"] for token in reply])

    async def _probe_lists(self, model: TgiModel, caller: Caller) -> None:
        """The limit is stated when a longer list is refused. Flash models list only what top_p has left."""
        body = {"inputs": probes.PROBE_TEXT, "parameters": {"max_new_tokens": 1, "details": True}}
        try:
            await self.upstream.post(
                "/generate", body | {"parameters": {"max_new_tokens": 1, "top_n_tokens": _ABSURD}}, caller
            )
        except ApiError as error:
            if not (stated := re.search(r"<= (\d+)\.", error.message)):
                raise
            model.dialect.listed_at_most = min(int(stated[1]), MAX_ALTERNATIVES)
        if model.dialect.listed_at_most:
            options = {"max_new_tokens": 1, "details": True, "top_p": 1e-5, "top_n_tokens": 1}
            reply = await self.upstream.post("/generate", body | {"parameters": options}, caller)
            with expected_shape():
                (token,), lists = reply["details"]["tokens"], reply["details"].get("top_tokens")
                model.dialect.listed_at_most *= bool(lists)  # its llama.cpp backend lists nothing
                model.dialect.lists_processed = bool(lists) and lists[0][0]["logprob"] == token["logprob"]

    async def _probe_chat(self, model: TgiModel, caller: Caller) -> PlainChat | None:
        """Chat takes the token route if our prompt is as long as the server's, and some text gives it."""
        fields = {"model": "tgi", "messages": probes.CONVERSATION}
        reply = await self.upstream.try_post(CHAT_PATH, fields | {"max_tokens": 1}, caller)
        own = model.tokenizer.template
        if reply is None or (own is None and not model.dialect.tokenizes_chat):
            return None
        for model.tokenizer.template in (own and own.untrimmed(), own):
            prompt = await model.encode_chat(fields, caller)
            with expected_shape():
                same = len(prompt.ids) == reply["usage"]["prompt_tokens"]
            if same and await model.tokenizer.text_of(prompt.ids, caller, prompt.text) is not None:
                return PlainChat(fields=parameters.PLAIN_CHAT_FIELDS, simple_only=not model.dialect.tokenizes_chat)
        return None
