"""What the proxy prints about a model once it has probed it."""

from collections import defaultdict

from logparity_conformance.verdicts import printable
from logparity_contract.backend import Model
from logparity_proxy.config import Policy
from logparity_proxy.planning.capabilities import Capability, find_capabilities


def banner(name: str, model: Model, policy: Policy) -> str:
    profile = model.profile
    server = " ".join(filter(None, (profile.backend, profile.version)))
    lines = [f"{name} on {server}: context {profile.context_length}, vocabulary {model.vocabulary.size}"]
    if profile.notes.fallback:
        lines.append(f"  Only OpenAI's routes are used. {profile.notes.fallback}")
    clauses: defaultdict[Capability, list[str]] = defaultdict(list)
    for clause, capability in find_capabilities(profile, policy).items():
        if capability.status != "native":
            clauses[capability].append(clause)
    for capability in sorted(clauses, key=lambda found: found.status == "refused"):
        lines.append(f"  {capability.status:<9}{' '.join(clauses[capability])}: {capability.detail}")
    lines += [f"  To spare the server work: {tip}" for tip in profile.notes.advice]
    # Names and versions are the server's text, and must not reach a terminal as control codes.
    return "\n".join(map(printable, lines))
