"""A model's PARAMETER lines, and the options of a request (api/types.go, server/routes.go)."""

import json

_DEFAULTS = {
    "num_predict": -1,
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.0,
    "typical_p": 1.0,
    "repeat_last_n": 64,
    "repeat_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "seed": -1,
    "stop": [],
}


class Modelfile:
    def __init__(self, text):
        self._stated = {}
        for line in text.splitlines():
            if line.startswith("PARAMETER "):
                _, name, value = line.split(maxsplit=2)
                if name == "stop":
                    self._stated.setdefault(name, []).append(value)
                else:
                    self._stated[name] = json.loads(value)

    def options(self, request):
        """A request's list of stops replaces the model's."""
        return _DEFAULTS | self._stated | request.get("options", {})

    def shown(self):
        lists = {name: value if isinstance(value, list) else [value] for name, value in self._stated.items()}
        return "\n".join(f"{name:30} {json.dumps(value)}" for name, values in lists.items() for value in values)
