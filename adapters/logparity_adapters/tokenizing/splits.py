"""The patterns that split text into words, for tokenizer files that name theirs or say nothing of it."""

from typing import NamedTuple


class Split(NamedTuple):
    patterns: list[str]
    takes_whole_words: bool = False  # whether a word in the vocabulary is taken without merging


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES


def _by_words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, ending: str = "", *, without: str = "", after_signs: str = r"\r\n/") -> str:
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{without}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{_SPACES}"


KIMI = r"[\p{Han}]+|" + _by_case(_THREE_DIGITS, f"{_CONTRACTION}?", without=r"&&[^\p{Han}]", after_signs=r"\r\n")

# By GGUF's names.
SPLITS = {
    "gpt-2": Split([_GPT2]),
    "smollm": Split([_DIGIT, _GPT2]),
    "llama-bpe": Split([_by_words(_THREE_DIGITS)], takes_whole_words=True),
    "qwen2": Split([_by_words(_DIGIT)]),
    "qwen35": Split([_by_words(_DIGIT, r"\p{L}\p{M}")]),
    "gpt-4o": Split([_by_case(_THREE_DIGITS, f"{_CONTRACTION}?")]),
    "tekken": Split([_by_case(_DIGIT)], takes_whole_words=True),
    "deepseek-v3": Split([_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK]),
    "kimi-k2": Split([KIMI], takes_whole_words=True),
}
