"""A model's PARAMETER lines, as the defaults that Ollama's own OpenAI routes take from them."""

import ast
import re
from dataclasses import dataclass

from logparity_contract.entries import Json
from logparity_contract.sampling import NEUTRAL_SAMPLING, PENALTY_FIELDS

# The first release in which `repeat_penalty` is known to be off by default.
_NEUTRAL_REPEAT_PENALTY_SINCE = (0, 33)


@dataclass(frozen=True, slots=True)
class Parameters:
    """Those routes set the temperature and `top_p` to 1. Options that we never send, such as `mirostat`, still hold."""

    stated: Json
    stops: list[str]
    release: tuple[int, ...]

    @classmethod
    def read(cls, shown: str, release: tuple[int, ...]) -> "Parameters":
        """The values are Go's literals, and its numbers and strings are also Python's."""
        lines = re.findall(r'^(\w+)\s+([-\d"].*)$', shown, re.MULTILINE)
        values = [(name, ast.literal_eval(value)) for name, value in lines]
        return cls(dict(values), [value for name, value in values if name == "stop"], release)

    @property
    def completion_defaults(self) -> Json:
        usual_penalty = 1.0 if self.release >= _NEUTRAL_REPEAT_PENALTY_SINCE else 1.1
        defaults: Json = {
            **NEUTRAL_SAMPLING,
            "top_k": int(self.stated.get("top_k", 40)) or -1,
            "min_p": self.stated.get("min_p", 0.0),
            "repetition_penalty": self.stated.get("repeat_penalty", usual_penalty),
        }
        if self.stated.get("typical_p", 1) < 1:
            defaults["typical_p"] = self.stated["typical_p"]
        if self.stated.get("seed", -1) >= 0:
            defaults["seed"] = int(self.stated["seed"])
        return defaults

    @property
    def chat_defaults(self) -> Json:
        defaults = self.completion_defaults | {name: self.stated.get(name, 0.0) for name in PENALTY_FIELDS}
        if self.stated.get("num_predict", -1) > 0:
            defaults["max_tokens"] = int(self.stated["num_predict"])
        return defaults
