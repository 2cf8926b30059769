"""The path of a request, in reading order: prepare it, and then for each choice generate, transcribe, repair, check."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from logparity_contract.backend import Chunks, Detail, Job, Model
from logparity_contract.caller import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Chunk, check_entries, merge, message_as_delta
from logparity_contract.errors import Unsupported, UpstreamFault
from logparity_contract.formats import ReplyFormat
from logparity_contract.offload import offload, size_of_entries
from logparity_contract.profile import Profile
from logparity_contract.prompt import Prompt
from logparity_contract.requests import ChatRequest, GenerationRequest, begun_text, functions_of
from logparity_proxy.config import Policy
from logparity_proxy.generation import cuts, prompts
from logparity_proxy.generation.aligning import Aligner
from logparity_proxy.generation.invariants import check_chunk, check_counts
from logparity_proxy.generation.jobs import make_job, parses_cuts
from logparity_proxy.generation.messages import MessageWriter
from logparity_proxy.models.audit import Sample
from logparity_proxy.models.registry import ModelRegistry
from logparity_proxy.models.watch import Watch
from logparity_proxy.planning import budget, memory, unverified
from logparity_proxy.planning.plan import Plan
from logparity_proxy.planning.planner import make_plan
from logparity_proxy.reading.spans import Reader, Speller
from logparity_proxy.reading.transcript import Transcript
from logparity_proxy.repairs.bias import emulate
from logparity_proxy.repairs.prompt_scores import PromptScores, scores_for
from logparity_proxy.repairs.refine import Refiner
from logparity_proxy.repairs.rescore import Rescorer

T = TypeVar("T")

_FEW_ENTRIES = 512  # these are read at once
_PROMPT_TAIL = 64  # tokens, which hold any delimiter that ends a prompt
_PLAIN_TEXT = ReplyFormat()


class Prepared(NamedTuple):
    """A request that has passed every check that can be made before generating."""

    request: GenerationRequest
    plan: Plan
    model: Model
    caller: Caller
    prompts: Sequence[Prompt]  # empty where the server makes the prompt
    sample: Sample | None  # gets the first choice, if the reply is to be audited
    names_weights: bool
    watch: Watch
    have_weights_changed: Callable[[], Awaitable[bool]]  # since the request began
    shows_entries: bool = True  # otherwise they need not be put with a text that we have written from them


class Admitted(Protocol):
    """What a request has been given by the time that its handler runs."""

    body: bytes
    models: ModelRegistry
    policy: Policy
    caller: Caller
    sample: Sample | None


class Prompter(Protocol):
    """Makes a chat's prompt in another way than from its messages alone."""

    def routes(self, profile: Profile) -> Profile:
        """The profile, with the routes that the request may take."""

    async def prompt(self, plan: Plan, model: Model) -> tuple[Plan, list[Prompt]]:
        """The list is empty on the server's chat route."""


async def prepare(request: GenerationRequest, admitted: Admitted, prompter: Prompter | None = None) -> Prepared:
    models, policy, caller = admitted.models, admitted.policy, admitted.caller
    watch = await models.watch(request.model, caller)
    prompts.check_listed_ids(request, watch.model)
    bias = {} if request.logit_bias is None else await prompts.read_bias(request.logit_bias, watch.model, caller)

    def plan_for(profile: Profile) -> Plan:
        return make_plan(request, bias, prompter.routes(profile) if prompter else profile, policy)

    model, plan = await unverified.plan_safely(watch, plan_for, caller, models.source.observer)
    for miss in plan.misses:
        caller.miss(miss)
    for clause in plan.marks:
        caller.mark(clause)
    caller.take_identity(plan.fields)

    if plan.sends_media_with_ids:
        model = await prompts.with_media(plan.fields, model, caller)
    if prompter is None:
        encoded = await prompts.read_prompts(request, plan, model, caller)
    else:
        plan, encoded = await prompter.prompt(plan, model)
    if not encoded and (room := await prompts.room_after(request, plan, model, caller)) is not None:
        plan = plan._replace(fields={**plan.fields, "max_tokens": min(room, plan.fields.get("max_tokens", room))})
    caller.spare_calls = budget.check(request, plan, encoded, model.profile, policy)
    await caller.memory.reserve(memory.foresee(request, plan, encoded, len(admitted.body)))

    if request.asks_for_tokens:
        await caller.wait_for_weights()
    sample = admitted.sample if admitted.sample and plan.mode == "raw" and not request.has_media else None
    if sample is not None:
        sample.watch, sample.was_scored = watch, plan.values is None or plan.values.view is None
    names_weights = policy.names_weights and request.asks_for_tokens
    return Prepared(request, plan, model, caller, encoded, sample, names_weights, watch, watch.weights_from_now())


def apply_ids_default(request: GenerationRequest, policy: Policy) -> None:
    if policy.returns_ids and "return_token_ids" not in request.model_fields_set:
        request.return_token_ids = True


def choices(prepared: Prepared, *, in_slices: bool = False) -> list[Chunks]:
    """The chunks of every choice, in the reply's order. Nothing is generated until they are read.

    A choice's first chunk has the prompt's ids and entries, and its last has the usage. With `in_slices` every
    entry comes with its text, also in a whole reply, and never trails it.
    """
    request = prepared.request
    encoded: Sequence[Prompt | None] = prepared.prompts or [None]
    scores = scores_for(request, prepared.plan, prepared.model, prepared.caller, encoded)
    return [
        _Choice(prepared, prompt, prompt_scores, place, number).chunks(
            None if place or number else prepared.sample, in_slices=in_slices
        )
        for place, (prompt, prompt_scores) in enumerate(zip(encoded, scores, strict=True))
        for number in range(request.n)
    ]


def reader_for(prepared: Prepared, prompt: Prompt | None, prompt_ids: Sequence[int]) -> Reader:
    """On the server's chat route there is no `prompt`."""
    plan, fields, model = prepared.plan, prepared.plan.fields, prepared.model
    if prompt is None:
        found = model.profile.format
        own = found.regions_for(fields)
    elif plan.style is not None:
        found, own = plan.style.format, tuple(model.driver.regions(plan.style, prompt, fields))
    else:
        found, own = _PLAIN_TEXT, ()
    begun = begun_text(fields) if own else ""
    tail = model.vocabulary.join(prompt_ids[-_PROMPT_TAIL - len(begun.encode()) :] if own else ())
    speller = Speller(model.vocabulary, prompt.unfinished if prompt else b"")
    return Reader(speller, own, found.start(tail.decode(errors="replace"), begun), functions_of(fields))


class _Choice:
    """One of a prompt's `n` choices. On the server's chat route there is no `prompt`: the server makes it."""

    def __init__(
        self, prepared: Prepared, prompt: Prompt | None, scores: PromptScores, place: int, number: int
    ) -> None:
        self._request = prepared.request
        self._plan = prepared.plan
        self._model = prepared.model
        self._caller = prepared.caller
        self._watch, self._have_weights_changed = prepared.watch, prepared.have_weights_changed
        self._prompt = prompt
        self._needs_aligning = prepared.shows_entries or prompt is None
        self._reader = partial(reader_for, prepared, prompt)
        self._scores = scores
        job = make_job(self._request, self._plan, self._model.profile, prompt, place, number)
        self._job = replace(job, prompt_alternatives=None) if scores.apart else job

    @property
    def _flows(self) -> bool:
        return self._plan.streams and self._request.stream

    def _generate(self) -> Chunks:
        if self._request.max_tokens == 0:
            return _nothing()
        if self._prompt is None:
            return self._model.driver.chat(self._job, self._caller)
        if self._plan.emulated is not None:
            return emulate(self._model, self._prompt, self._job, self._plan.emulated, self._caller)
        return self._model.driver.generate(self._prompt, self._job, self._caller)

    def _transcript(self, *, keeps_all: bool) -> Transcript:
        plan, chat_route = self._plan, self._model.profile.routes.chat
        transcript = Transcript(
            self._model.vocabulary,
            plan.fields,
            every_token=keeps_all or plan.detail is Detail.EVERY_TOKEN,
            unfinished=self._prompt.unfinished if self._prompt else b"",
            knows_no_stops=plan.own_stops,
            may_miss_stops=chat_route is not None and chat_route.may_miss_stops,
            shown=plan.shown_tokens,
        )
        plain = self._model.profile.routes.plain_chat
        if isinstance(self._request, ChatRequest) and self._prompt and plain and plain.drops_first_space:
            transcript.drops_first_space = not self._request.continue_final_message
        return transcript

    async def _transcribe(self, *, keeps_all: bool) -> Chunks:
        """Gives the generated tokens their text, and ends it where the request says."""
        if self._prompt is not None and self._scores.apart:
            await self._scores.entries(self._prompt.ids)  # before a stream is open: some servers score only when idle
        transcript = self._transcript(keeps_all=keeps_all)

        def read(given: Chunk) -> Chunk:
            check_chunk(given, self._model.vocabulary.size)
            return transcript.advance(given)

        prompt_ids, values = None, self._plan.values
        keeps_entries = not self._flows or (values is not None and values.view is None)
        alternatives = values.alternatives if values else None
        async with aclosing(self._generate()) as generated:
            async for given in generated:
                if keeps_entries:
                    await self._caller.memory.use(memory.cost_of_entries(len(given.entries), alternatives))
                chunk = await _in_time(read, given)
                if prompt_ids is None:
                    await self._watch.verify_if_needed(self._caller)
                    prompt_ids = await self._add_prompt(chunk)
                else:
                    chunk.prompt_ids = None
                if chunk.finish:
                    break
                yield chunk
            else:
                raise UpstreamFault("The upstream's reply ended without a finish reason.")
        if transcript.cut_short and self._plan.streams and self._request.asks_for_tokens:
            await self._model.driver.note_weights(self._caller)
        self._count(chunk, len(prompt_ids), transcript)
        if transcript.cut_short and (name := self._model.profile.blanks.matched_field):
            chunk.choice_fields = chunk.choice_fields | {name: transcript.matched}
        chunk.stopped_by = transcript.matched
        chunk.is_stopped = transcript.cut_short and self._prompt is None
        if parses_cuts(self._model.profile, self._prompt) and chunk.is_cut and self._plan.detail is not Detail.TEXT:
            chunk = await self._mend_cut(chunk, prompt_ids)
        if self._prompt is None and chunk.message is not None and self._request.stream and not self._plan.streams:
            chunk.message = message_as_delta(chunk.message)
        yield chunk

    async def _mend_cut(self, chunk: Chunk, prompt_ids: Sequence[int]) -> Chunk:
        spans, _ = await _in_time(self._reader(prompt_ids).read, chunk)
        if chunk.is_stopped and not chunk.end_token:
            with_stops = replace(self._job, fields={**self._job.fields, "stop": self._plan.fields["stop"]})
            run = partial(self._whole_chat, replace(with_stops, detail=Detail.TEXT))
            chunk = await cuts.at_stop(chunk, spans, run)
        return cuts.without_lone_markup(chunk, spans) if self._request.stream else chunk

    async def _whole_chat(self, job: Job) -> Chunk | None:
        try:
            return merge([part async for part in self._model.driver.chat(replace(job, stream=False), self._caller)])
        except Unsupported:
            return None

    def _count(self, last: Chunk, prompt_length: int, transcript: Transcript) -> None:
        profile = self._model.profile
        if transcript.cut_short:
            last.usage.pop("completion_tokens", None)
        # A miss that the caller has accepted may be just such a difference, and media have no ids.
        if not self._caller.has_inexact_entries:
            known_length = prompt_length if prompt_length and profile.tokens.knows_prompts else None
            entries = None if self._plan.detail is Detail.TEXT else transcript.generated + last.unlisted
            check_counts(last, None if self._request.has_media else known_length, entries, profile.context_length)
        last.usage = {"prompt_tokens": prompt_length, "completion_tokens": transcript.generated} | last.usage

    async def _write_message(self) -> Chunks:
        """Finds the reasoning and tool calls in text from the token route."""
        plan, prompt = self._plan, self._prompt
        assert plan.style is not None
        assert prompt is not None
        writer = MessageWriter(
            plan.style,
            self._reader(prompt.ids),
            plan.fields,
            self._model,
            self._caller,
            streams=self._request.stream,
            again=self._again,
        )
        async with aclosing(self._transcribe(keeps_all=True)) as transcribed:
            async for chunk in transcribed:
                if (written := await writer.advance(chunk)) is not None:
                    yield written

    async def _again(self, sent: Sequence[int]) -> Chunk | None:
        plan = self._plan
        is_repeatable = isinstance(self._request, ChatRequest) and self._request.has_usual_ending
        if not is_repeatable or plan.emulated or plan.own_stops or not {"stop", "min_tokens"}.isdisjoint(plan.fields):
            return None
        chunk = await self._whole_chat(replace(self._job, detail=max(plan.detail, Detail.TOKENS)))
        if chunk is None:
            return None
        check_chunk(chunk, self._model.vocabulary.size)
        if [entry.id for entry in chunk.entries[: len(sent)]] != list(sent):
            return None
        chunk.entries = chunk.entries[len(sent) :]
        return self._transcript(keeps_all=True).advance(chunk)

    async def _add_prompt(self, first: Chunk) -> Sequence[int]:
        first.prompt_ids = self._prompt.ids if self._prompt else first.prompt_ids
        if first.prompt_ids is None:
            if self._request.return_token_ids or self._plan.prompt_values is not None:
                clause = Clause.T3 if self._request.return_token_ids else Clause.C5
                self._caller.miss(Unsupported(clause, "The backend's prompt is unknown", "Send plain text"))
            return ()
        if self._scores.apart:
            first.prompt_entries = await self._scores.entries(first.prompt_ids)
        elif first.prompt_entries is not None:
            await self._scores.checked(first.prompt_entries)
        return first.prompt_ids

    async def chunks(self, sample: Sample | None, *, in_slices: bool) -> Chunks:
        """Puts entries with their text, repairs those that lack values, and checks every one before it leaves."""
        request, plan, model, caller = self._request, self._plan, self._model, self._caller
        timing, values = plan.timing if self._flows else None, plan.values
        rescorer = values and Rescorer(
            model,
            values,
            caller,
            timing=timing,
            may_trail=not in_slices,
            have_weights_changed=self._have_weights_changed,
        )
        refiner = (
            Refiner(model, values.refinement, caller, self._have_weights_changed)
            if values and values.refinement
            else None
        )

        has_message = self._prompt is None or plan.style is not None
        is_sliced = plan.detail is not Detail.TEXT and (request.stream or in_slices)
        is_compared = self._needs_aligning and (is_sliced or (plan.detail is not Detail.TEXT and has_message))
        aligner = Aligner(plan, model.vocabulary, caller, self._reader, in_slices=is_sliced)
        reads_values, shows_tokens = plan.reads_values, request.asks_for_tokens
        is_verified, length = False, 0

        async with aclosing(self._write_message() if plan.style else self._transcribe(keeps_all=is_compared)) as source:
            async for given in source:
                if reads_values:
                    caller.check_sound(length := length + len(given.prompt_ids or ()) + len(given.entries))
                slices = await _in_time(aligner.advance, given) if is_compared else [given]
                if not (aligner.is_aligned or is_verified):
                    is_verified = True
                    await self._watch.verify_now(caller)  # another vocabulary would explain it too
                for chunk in slices:
                    for ready in await rescorer.advance(chunk) if rescorer else [chunk]:
                        await _in_time(_check, ready)
                        if refiner is not None:
                            await refiner.advance(ready)
                        if shows_tokens:
                            caller.check_same_weights()
                        if sample is not None:
                            sample.add(ready)
                        yield ready


async def _in_time(step: Callable[[Chunk], T], chunk: Chunk) -> T:
    count = len(chunk.entries)
    return step(chunk) if count < _FEW_ENTRIES else await offload(size_of_entries(count, 1), step, chunk)


def _check(chunk: Chunk) -> None:
    check_entries(chunk.entries)


async def _nothing() -> Chunks:
    yield Chunk(finish="length")
