"""What the proxy prints about a model once it has probed it."""

from collections import defaultdict

from logparity_contract.backend import Model
from logparity_proxy.capabilities import Capability, capabilities
from logparity_proxy.policy import Policy


def banner(name: str, model: Model, policy: Policy) -> str:
    profile = model.profile
    server = " ".join(filter(None, (profile.backend, profile.version)))
    lines = [f"{name} on {server}: context {profile.context_length}, vocabulary {model.vocabulary.size}"]
    clauses: defaultdict[Capability, list[str]] = defaultdict(list)
    for clause, capability in capabilities(profile, policy).items():
        if capability.status != "native":
            clauses[capability].append(clause)
    for capability in sorted(clauses, key=lambda found: found.status == "refused"):
        lines.append(f"  {capability.status:<9}{' '.join(clauses[capability])}: {capability.detail}")
    # Names and versions are the server's text, and must not reach a terminal as control codes.
    return "\n".join("".join(char if char.isprintable() else "?" for char in line) for line in lines)
