"""What can be served while a model's tokenizer is missing: text in and text out, as the bare server gives it."""

from logparity_contract.backend import Caller
from logparity_contract.clauses import Clause
from logparity_contract.entries import Json
from logparity_contract.influences import NEUTRAL_SAMPLING
from logparity_contract.requests import ChatRequest, CompletionRequest, GenerationRequest
from logparity_proxy.config import Policy
from logparity_proxy.planning import refusals


def fields_to_relay(request: GenerationRequest, policy: Policy, caller: Caller) -> Json | None:
    """None for a request that needs the tokenizer. The backend has the last word on the fields."""
    if _needs_tokens(request):
        return None
    fields = request.job_fields()
    if policy.pins_sampling:
        fields = {**NEUTRAL_SAMPLING, **fields}
    if not policy.allows_steering:
        refusals.check_not_steering(request, fields)
    if isinstance(request, ChatRequest) and not request.has_usual_ending:
        caller.mark(Clause.C6)
    if request.n > 1:
        fields["n"] = request.n
    if isinstance(request, CompletionRequest):
        fields["prompt"] = request.prompt[0] if len(request.prompt) == 1 else request.prompt
    return fields


def _needs_tokens(request: GenerationRequest) -> bool:
    if request.asks_for_tokens or request.logit_bias or request.echo or request.max_tokens == 0:
        return True
    if request.best_of not in (None, request.n):
        return True
    if request.stream and request.sequences > 1:  # servers open choices in any order (C4)
        return True
    # An id outside the vocabulary ends some servers.
    return isinstance(request, CompletionRequest) and not isinstance(request.prompt[0], str)
