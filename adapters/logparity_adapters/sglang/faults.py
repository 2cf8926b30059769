"""What each release's OpenAI routes get wrong, for `/capabilities`. No repair depends on this list."""

from logparity_contract.influences import View

_ALWAYS = {
    "V5": "chat streams drop or resend entries",
    "T2": "pieces of a character share keys with other tokens",
    "T3": "streams give no ids",
    "T4": "a start token in the text is added again",
    "C2": "the end token and tokens inside a stop string have entries",
    "C3": "chat streams drop entries",
    "C5": "prompt_logprobs is ignored",
    "L1": "maps lack the picked token, and logprobs 0 fails",
    "L3": "max_tokens 0 is refused, or generates a token",
    "L5": "offsets are always -1",
    "B2": "only ids are accepted",
    "B3": "no route gives a token's bytes",
    "F1": "best_of and other fields are dropped",
    "F4": "errors have other shapes",
}


def known_faults(release: tuple[int, ...], view: View) -> dict[str, str]:
    faults = dict(_ALWAYS)
    if view.shows:
        faults |= dict.fromkeys(("V1", "V3"), f"values change with {view.shows.describe()}")
        faults["V4"] = "masked tokens are listed at -3.4e38"
    if release < (0, 5, 21):
        faults["V2"] = "alternatives are repeated across positions"
        faults["T1"] = "pieces of a character have the bytes of U+FFFD"
    if release < (0, 4, 7):
        faults["B1"] = "logit_bias is ignored; emulated at temperature 0"
    if release < (0, 3, 1):
        faults["V6"] = "prompt scores shift inside a batch"
    return faults
