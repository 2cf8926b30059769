"""Turns a request's prompts and bias into ids that are known to fit the model, before anything is generated."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from logparity_contract.backend import Model
from logparity_contract.caller import Caller
from logparity_contract.errors import ErrorCode, InvalidRequest
from logparity_contract.offload import offload, size_of_entries, take_turn
from logparity_contract.prompt import Prompt
from logparity_contract.requests import CompletionRequest, GenerationRequest, is_id_list
from logparity_proxy.generation.bias import NotOneToken, not_one_token, resolve_bias
from logparity_proxy.planning.plan import Plan, Strategy

_BIAS_KEYS_SHOWN, _BIAS_TEXT_SHOWN = 5, 200
# A text with more characters than this for each token of the context is first counted, a slice at a time.
_USUAL_TOKEN_LENGTH, _SLICE = 6, 2**15
_ID_BYTES, _PROMPTS_AT_ONCE = 40, 8


async def read_bias(bias: Any, model: Model, caller: Caller) -> dict[int, float]:
    try:
        size = size_of_entries(len(bias)) if isinstance(bias, dict | list) else 0
        return await offload(size, resolve_bias, bias, model.vocabulary)
    except NotOneToken as error:
        problems = []
        for text in error.texts[:_BIAS_KEYS_SHOWN]:
            split = await model.driver.encode(text[:_BIAS_TEXT_SHOWN], caller, add_special_tokens=False)
            problems.append(not_one_token(text, split.ids, model.vocabulary))
        raise InvalidRequest("logit_bias", ". ".join(problems)) from None


def check_listed_ids(request: GenerationRequest, model: Model) -> None:
    model.vocabulary.check(request.stop_token_ids, "stop_token_ids")
    model.vocabulary.check(request.allowed_token_ids or (), "allowed_token_ids")
    if (given := (request.model_extra or {}).get("input_ids")) is not None:
        if not (given and is_id_list(given)):
            raise InvalidRequest("input_ids", "must be a list of ids")
        model.vocabulary.check(given, "input_ids")
    model.vocabulary.check(request.logprob_token_ids, "logprob_token_ids")


async def with_media(fields: Mapping[str, Any], model: Model, caller: Caller) -> Model:
    """The model for one conversation that has media. Nothing else may be generated or scored on it."""
    await check_messages(fields["messages"], model, caller)
    return replace(model, driver=await model.driver.with_media(fields, caller))


async def read_prompts(request: GenerationRequest, plan: Plan, model: Model, caller: Caller) -> list[Prompt]:
    """Empty where the server makes the prompt."""
    if isinstance(request, CompletionRequest):
        return await _read_listed(request, model, caller)
    if plan.strategy is Strategy.TOKENS:
        return [await _read_conversation(plan.fields, model, caller)]
    return []


async def room_after(request: GenerationRequest, plan: Plan, model: Model, caller: Caller) -> int | None:
    """How many tokens may follow a prompt that the server makes, where it would drop some to make room for more."""
    tokens = model.profile.tokens
    is_past_the_end = tokens.caps_replies and (request.max_tokens or 0) >= model.profile.context_length
    if (tokens.truncates_prompts is False and not is_past_the_end) or not tokens.knows_prompts or request.has_media:
        return None
    prompt = await _read_conversation(plan.fields, model, caller)
    return model.profile.context_length - len(prompt.ids)


async def _read_listed(request: CompletionRequest, model: Model, caller: Caller) -> list[Prompt]:
    encoded: dict[str, Prompt] = {}
    prompts = []
    for given in request.prompt:
        if isinstance(given, str):
            if given not in encoded:
                await check_text(given, model, caller, "prompt")
                encoded[given] = await model.driver.encode(
                    given, caller, add_special_tokens=request.add_special_tokens is not False
                )
                check_fit(encoded[given].ids, request.max_tokens, model, "prompt")
            prompt = encoded[given]
        else:
            check_fit(given, request.max_tokens, model, "prompt")
            prompt = await offload(8 * len(given), Prompt.from_ids, given, model.vocabulary)
        prompts.append(prompt)
        await caller.memory.use(_ID_BYTES * len(prompt.ids) + 4 * len(prompt.text))
        if len(prompts) % _PROMPTS_AT_ONCE == 0:
            await take_turn()
    return prompts


async def _read_conversation(fields: Mapping[str, Any], model: Model, caller: Caller) -> Prompt:
    await check_messages(fields["messages"], model, caller)
    prompt = await model.driver.encode_chat(fields, caller)
    check_fit(prompt.ids, fields.get("max_tokens", 1), model, "messages")
    return prompt


async def check_messages(messages: Sequence[dict[str, Any]], model: Model, caller: Caller) -> None:
    """A template may leave out most of an earlier answer, such as its reasoning."""
    check_text_length(sum(len(_text_of(message)) for message in messages), model, "messages")
    kept = "".join(_text_of(message) for message in messages if message["role"] != "assistant")
    await check_text(kept, model, caller, "messages")


async def check_text(text: str, model: Model, caller: Caller, param: str) -> None:
    """Refuse a text that is far past the context before all of it is tokenized."""
    context = model.profile.context_length
    check_text_length(len(text), model, param)
    if len(text) <= max(_USUAL_TOKEN_LENGTH * context, 2 * _SLICE):
        return
    least = 0
    for start in range(0, len(text), _SLICE):
        (ids,) = await model.driver.split([text[start : start + _SLICE]], caller)
        least += len(ids) - model.vocabulary.longest  # a cut may split one token into its bytes
        if least > context:
            problem = f"has over {least} tokens, and the context holds {context}"
            raise InvalidRequest(param, problem, code=ErrorCode.CONTEXT_LENGTH_EXCEEDED)


def check_text_length(characters: int, model: Model, param: str) -> None:
    """Refuse, without tokenizing it, a text that no tokenization could fit."""
    context = model.profile.context_length
    if characters > context * model.vocabulary.longest:
        raise InvalidRequest(
            param,
            f"{characters} characters cannot fit the context of {context} tokens",
            code=ErrorCode.CONTEXT_LENGTH_EXCEEDED,
        )


def check_fit(ids: Sequence[int], max_tokens: int, model: Model, param: str) -> None:
    context = model.profile.context_length
    if not ids:
        raise InvalidRequest(param, "has no tokens")
    if len(ids) + min(max_tokens, 1) > context:
        raise InvalidRequest(
            param, f"has {len(ids)} tokens, and the context holds {context}", code=ErrorCode.CONTEXT_LENGTH_EXCEEDED
        )
    longest = model.profile.tokens.longest_prompt
    if longest is not None and len(ids) > longest:
        problem = f"has {len(ids)} tokens, and the backend reads at most {longest}"
        raise InvalidRequest(param, problem, code=ErrorCode.CONTEXT_LENGTH_EXCEEDED)
    if len(ids) + max_tokens > context and not model.profile.tokens.caps_replies:
        problem = f"is {max_tokens}, but the prompt leaves {context - len(ids)} of the context's {context} tokens"
        raise InvalidRequest("max_tokens", problem, code=ErrorCode.CONTEXT_LENGTH_EXCEEDED)
    model.vocabulary.check(ids, param)


def _text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content if part["type"] == "text")
