"""What may be refused on the zoo's models.

These are rules and not lists of cases, since the models' weights differ from one machine to the next.
"""


def may_be_refused(setup, request, clause):
    by_server = {"ollama": _on_ollama, "ollama-0.33": _on_later_ollama, "llamacpp": _on_llamacpp}
    rules = by_server.get(setup.server, by_server.get(setup.family))
    return rules is not None and bool(rules(request, setup.model).get(clause))


def _has_penalty(request):
    return "presence_penalty" in request or "frequency_penalty" in request


def _ends_with_assistant(request):
    return "messages" in request and request["messages"][-1]["role"] == "assistant"


def _on_llamacpp(request, model):
    """Under a grammar it must write the reply in one run, and for a thinking model on its chat route."""
    if "response_format" not in request and request.get("tool_choice") != "required":
        return {}
    return {
        "F1": "min_tokens" in request,
        "F5": _has_penalty(request),
        "C6": model == "thinker" and _ends_with_assistant(request),
    }


def _on_ollama(request, model):
    """It gives no ids, lists 20 tokens, and spells every piece of a character alike."""
    if "options" in request:
        return {"S3": True}
    has_entries, is_chat = "logprobs" in request, "messages" in request
    on_chat_route = "tools" in request or (model == "thinker" and "response_format" in request)
    is_emulated = "logit_bias" in request or _has_penalty(request)
    unknown_fields = {"min_tokens", "ignore_eos", "add_generation_prompt"} & request.keys()
    return {
        "V2": request.get("top_logprobs")
        or request.get("prompt_logprobs")
        or (not is_chat and request.get("logprobs")),
        "T1": has_entries or is_emulated or "stop_token_ids" in request,
        "T3": request.get("return_token_ids"),
        "C3": on_chat_route and (has_entries or "stop_token_ids" in request),
        "C5": "prompt_logprobs" in request,
        "C6": on_chat_route and has_entries and _ends_with_assistant(request),
        "L2": (has_entries and not is_chat) or is_emulated,
        "L3": request.get("echo"),
        "L4": is_emulated,
        "B1": is_emulated,
        "F1": unknown_fields or request.get("tool_choice", "none") != "none",
        "F5": has_entries and _has_penalty(request),
    }


def _on_later_ollama(request, model):
    """Of the pieces of a character, llama-server gives it only the last one's value."""
    return _on_ollama(request, model) | {"V3": "logprobs" in request}
