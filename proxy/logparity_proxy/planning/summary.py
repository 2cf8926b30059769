"""What a server gets wrong and what we do about it, in a few sentences for someone who has not read the contract."""

from collections.abc import Mapping

from logparity_contract.clauses import Clause
from logparity_contract.profile import Profile
from logparity_proxy.planning.capabilities import Capability

# The faults that users meet, each with the clauses that show it.
_FAULTS = {
    "can give logprobs that are not the model's own; logparity measures those again": (Clause.V1, Clause.V3),
    "can list the wrong alternatives; logparity lists the true ones": (Clause.V2,),
    "drops logprobs from streams; logparity restores them": (Clause.V5,),
    "lets other requests change its scores; logparity keeps them apart": (Clause.V6,),
    "misspells some tokens; logparity spells them from their ids": (Clause.T1, Clause.T2),
    "ignores logit_bias; logparity applies it": (Clause.B1,),
}
_USES = {
    "logprobs": Clause.V1,
    "token ids": Clause.T3,
    "scoring a prompt": Clause.L3,
    "scoring options": Clause.S1,
    "logit_bias": Clause.B1,
}


def in_sentences(profile: Profile, found: Mapping[Clause, Capability]) -> list[str]:
    known = profile.notes.faults.keys() - profile.notes.presumed
    repaired = {clause for clause in known if found[clause].status == "repaired"}
    sentences = [f"This server {fault}." for fault, clauses in _FAULTS.items() if repaired.intersection(clauses)]
    if profile.notes.presumed:
        sentences.append("logparity does not know this server's faults, so it rebuilds and checks all logprobs.")
    if refused := [use for use, clause in _USES.items() if found[clause].status == "refused"]:
        sentences.append(f"logparity cannot get these right here, and refuses them: {', '.join(refused)}.")
    if profile.notes.fallback:
        sentences.append(f"Only OpenAI's routes are used. {profile.notes.fallback}")
    return sentences or ["Its logprobs need no repair."]
