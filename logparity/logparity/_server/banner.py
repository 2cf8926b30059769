"""What the proxy prints when it starts."""

from logparity_conformance.verdicts import printable
from logparity_contract.backend import Model
from logparity_contract.profile import UNSTATED_CONTEXT
from logparity_proxy.config import Policy
from logparity_proxy.planning.capabilities import find_capabilities
from logparity_proxy.planning.summary import in_sentences

_EXAMPLE = '{"prompt": "The capital of France is", "max_tokens": 1, "logprobs": 3}'


def banner(name: str, model: Model, policy: Policy) -> str:
    """About a model that has been probed."""
    profile = model.profile
    server = " ".join(filter(None, (profile.backend, profile.version)))
    is_stated = profile.context_length != UNSTATED_CONTEXT
    context = f", with a context of {profile.context_length:,} tokens" if is_stated else ""
    lines = [
        f"Serving {name} on {server}{context}.",
        *in_sentences(profile, find_capabilities(profile, policy)),
        *(f"To spare the server work: {tip}" for tip in profile.notes.advice),
    ]
    # Names and versions are the server's text, and must not reach a terminal as control codes.
    return "\n  ".join(map(printable, lines))


def invitation(url: str, *, needs_key: bool) -> str:
    key = ' -H "Authorization: Bearer $LOGPARITY_API_KEY"' if needs_key else ""
    return (
        f"Ready: base_url is {url}/v1. Open {url}/ for the details, or try:\n"
        f"  curl '{url}/v1/completions'{key} -H 'Content-Type: application/json' -d '{_EXAMPLE}'"
    )
