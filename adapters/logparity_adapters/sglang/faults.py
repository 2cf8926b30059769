"""What each release's OpenAI routes get wrong, for `/capabilities`. No repair depends on this list."""

from logparity_contract.clauses import Clause
from logparity_contract.sampling import View

_ALWAYS = {
    Clause.V5: "chat streams drop or resend entries",
    Clause.T2: "pieces of a character share keys with other tokens",
    Clause.T3: "streams give no ids",
    Clause.T4: "a start token in the text is added again",
    Clause.C2: "the end token and tokens inside a stop string have entries",
    Clause.C3: "chat streams drop entries",
    Clause.C5: "prompt_logprobs is ignored",
    Clause.C6: "a final assistant message is read as the user's, or continued without the template",
    Clause.L1: "maps lack the picked token, and logprobs 0 fails",
    Clause.L3: "max_tokens 0 is refused, or generates a token",
    Clause.L5: "offsets are always -1",
    Clause.B2: "only ids are accepted",
    Clause.B3: "no route gives a token's bytes",
    Clause.F1: "best_of and other fields are dropped",
    Clause.F4: "errors have other shapes",
    Clause.F5: "stop strings do not wait for min_tokens",
}


def known_faults(release: tuple[int, ...], view: View) -> dict[Clause, str]:
    faults = dict(_ALWAYS)
    if view.shows:
        faults |= dict.fromkeys((Clause.V1, Clause.V3), f"values change with {view.shows.describe()}")
        faults[Clause.V4] = "masked tokens are listed at -3.4e38"
    if release < (0, 5, 21):
        faults[Clause.V2] = "alternatives are repeated across positions"
        faults[Clause.T1] = "pieces of a character have the bytes of U+FFFD"
    if release < (0, 4, 7):
        faults[Clause.B1] = "logit_bias is ignored; emulated at temperature 0"
    if release < (0, 3, 1):
        faults[Clause.V6] = "prompt scores shift inside a batch"
    return faults
