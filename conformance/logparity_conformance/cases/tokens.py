"""T1 to T3: an entry is one token, with that token's own bytes and id."""

from logparity_conformance.cases.case import PROXY_OR_REFUSAL, Basis, case
from logparity_conformance.cases.setups import echoed, end_entry, ended, rare, require_rare_characters, token_ids
from logparity_conformance.entries import REPLACEMENT, Token, names, spelled, unescape
from logparity_conformance.probe import long_enough
from logparity_conformance.prompts import RARE
from logparity_conformance.replies import Reply
from logparity_conformance.trial import Trial
from logparity_conformance.verdicts import CannotRun, Inconclusive, Wrong, quoted

RARE_TEXT = f"The sign said {RARE} and caf\u00e9 in red"


def _with_bytes(token: Token) -> str:
    return f"{quoted(token.text)} with bytes {quoted(None if token.data is None else list(token.data))}"


def every_token_listed(reply: Reply, *, but_the_end: bool) -> None:
    generated, listed = reply.completion_tokens, len(reply.choice.entries)
    if generated is None:
        raise Inconclusive("The reply does not say how many tokens were generated.", reply)
    if listed not in (generated, generated - (but_the_end and reply.choice.ended)):
        raise Wrong(f"an entry for each of {generated} generated tokens", names(reply.choice.entries), reply)


@case("T1.bytes", Basis.SPEC, "A whole token's bytes are its text, leading space included")
async def whole_bytes(trial: Trial) -> None:
    reply = long_enough(await trial.chat(), 1)
    tokens = [token for entry in reply.entries for token in entry.tokens if token.data and token.plain]
    if not tokens:
        raise CannotRun("The entries have no bytes.", reply, cause="C1.shape")
    for token in tokens:
        if token.data != token.text.encode(errors="replace"):
            raise Wrong("the same characters in both", _with_bytes(token), reply)


@case("T1.fragments", Basis.SPEC, "A piece of a character has its own bytes", PROXY_OR_REFUSAL)
async def fragments(trial: Trial) -> None:
    reply = await trial.chat(await rare(trial))
    entries = reply.entries[:-1] if end_entry(reply) else reply.entries
    text = reply.choice.text.rstrip(REPLACEMENT)
    for entry in entries:
        picked, twin = entry.picked, next((t for t in entry.top if t.logprob == entry.picked.logprob), None)
        # A model can write U+FFFD itself, but then the text has it too.
        lost = picked.blurred and REPLACEMENT not in text and (not text.isascii() or bool(picked.key))
        merged = twin is not None and twin.fragment and not entry.listed(picked) and picked.key.endswith(twin.key)
        if lost or merged:
            raise Wrong(f"the token's own part of the bytes of {quoted(text)}", _with_bytes(picked), reply)
    if not any(entry.picked.fragment for entry in entries):
        raise Inconclusive("No entry is a piece of a character.", reply)
    if not reply.choice.structured and spelled(entries).strip(REPLACEMENT + " ") != text.strip(REPLACEMENT + " "):
        raise Wrong(f"bytes that join to {quoted(text)}", quoted(spelled(entries)), reply)


@case("T1.one-per-token", Basis.SPEC, "Pieces of a character have an entry each", PROXY_OR_REFUSAL)
async def one_per_token(trial: Trial) -> None:
    reply = await trial.ask(await rare(trial))
    every_token_listed(reply, but_the_end=True)
    require_rare_characters(reply)


@case("T1.special", Basis.OBSERVED, "A special token has its literal text and null bytes", PROXY_OR_REFUSAL)
async def special(trial: Trial) -> None:
    reply = await ended(trial)
    if end_entry(reply) is None:
        reply = await ended(trial, return_token_ids=True)
    if (entry := end_entry(reply)) is None:
        raise Inconclusive("No reply has an entry for the end token.", reply)
    if not entry.picked.text or entry.picked.data is not None:
        raise Wrong("the end token's text with bytes None", _with_bytes(entry.picked), reply)


@case("T2.chat", Basis.OBSERVED, "In chat, a piece of a character is spelled with escapes", PROXY_OR_REFUSAL)
async def chat_escapes(trial: Trial) -> None:
    reply = await trial.chat(await rare(trial))
    pieces = [token for entry in reply.entries for token in entry.tokens if token.fragment]
    if not pieces:
        raise Inconclusive("No token has the bytes of a piece of a character.", reply, cause="T1.fragments")
    for token in pieces:
        if unescape(token.text) != token.key:
            raise Wrong(f"the spelling {repr(token.key)[1:]}", _with_bytes(token), reply)


@case(
    "T2.completions", Basis.OBSERVED, "In completions, a piece of a character is spelled bytes:\\xNN", PROXY_OR_REFUSAL
)
async def completion_escapes(trial: Trial) -> None:
    reply = await echoed(trial, RARE_TEXT)
    # The first token may be a start token and the last an end token, which some servers write as nothing.
    if RARE not in spelled(reply.entries) or any(entry.picked.blurred for entry in reply.entries[1:-1]):
        raise Wrong(f"tokens that each spell their part of {quoted(RARE_TEXT)}", names(reply.entries), reply)
    if not any(entry.picked.fragment for entry in reply.entries):
        raise Inconclusive("No echoed token is a piece of a character.", reply)
    for entry in reply.entries:
        if (twin := entry.listed(entry.picked)) and twin.logprob < entry.picked.logprob - await trial.tolerance():
            raise Wrong(f"{entry.picked} in its map", f"another token's value under that key: {twin}", reply)


@case("T3.ids", Basis.CHOICE, "return_token_ids gives the prompt's ids and one for each entry", PROXY_OR_REFUSAL)
async def ids(trial: Trial) -> None:
    reply = await trial.ask(trial.prompts.brief, return_token_ids=True)
    part = reply.choice.parts[0]
    prompt_ids = reply.documents[0].get("prompt_token_ids") or part.get("prompt_token_ids")
    if not (part.get("token_ids") and token_ids(reply) and isinstance(prompt_ids, list)):
        actual = f"token_ids {quoted(part.get('token_ids'))}, prompt_token_ids {quoted(prompt_ids, 40)}"
        raise Wrong("token_ids and prompt_token_ids, or a refusal", actual, reply)
    if len(token_ids(reply)) != len(reply.entries):
        raise Wrong(f"an entry for each of {quoted(token_ids(reply))}", names(reply.entries), reply)
    if reply.prompt_tokens not in (None, len(prompt_ids)):
        raise Wrong(f"{reply.prompt_tokens} prompt ids, as usage says", str(len(prompt_ids)), reply)
    every_token_listed(reply, but_the_end=False)
