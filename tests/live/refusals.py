"""For each target, exactly the cases that are refused, each with the clause that its refusal names.

A new refusal fails the suite, and so does one that has gone. A case is refused alike streamed and unstreamed.
"""

from tests.live.cases import CASES, CHOICES

_TEMPERED = {name: "V7" for name in CASES if name.startswith("mode temperature") and "zero" not in name}
_TEMPERED["mode temperature, chosen tokens"] = "V9"
_HUNDRED = {"chat a hundred alternatives": "C1", "legacy a hundred prompt_logprobs": "C5"}
_CHOSEN = dict.fromkeys(("chat chosen tokens", "legacy chosen tokens"), "V9")
_SAMPLING = {"mode sampling": "V7"}
_MODES = _TEMPERED | _SAMPLING
_TOOLS = {"chat forced tool call": "F1"}
_SAMPLED_BIAS = {"legacy sampled bias": "B1"}

# Ollama shows only its 20 best tokens, and no ids.
_OLLAMA = {
    **_SAMPLING,
    **_HUNDRED,
    **_TOOLS,
    **_SAMPLED_BIAS,
    "mode temperature with a bias": "B1",
    "chat ids": "T3",
    "legacy ids": "T3",
}
_OLLAMA_WITHOUT_SCORER = {
    **_TEMPERED,
    **_CHOSEN,
    "mode temperature with a bias": "B1",
    "chat fragments": "V2",
    "legacy fragments": "V2",
    "legacy twenty alternatives": "V2",
    "chat forced token": "B1",
    "chat prompt_logprobs": "C5",
    "legacy prompt_logprobs": "C5",
    "echo": "L3",
    "echo sampled": "L3",
    "echo only": "L3",
    "echo no alternatives": "L3",
    "echo as a harness sends it": "L3",
    "choices: 24 letters": "S3",
    "choices: trailing space": "S3",
    "choices: inside a word": "S3",
    "choices: only some merge": "S3",
    "choices: one extends another": "S3",
    "choices: emoji and CJK": "S3",
    "choices: no shared token": "S3",
    "choices: chat": "S3",
}
_TGI = {**_HUNDRED, **_SAMPLED_BIAS, "mode temperature with a bias": "B1", "echo only": "V2"}
# Without ids, a piece of a character cannot be told from another.
_GENERIC = {
    **_MODES,
    **_HUNDRED,
    "legacy fragments": "T1",
    "legacy twenty alternatives": "V2",
    "echo only": "V2",
    "choices: emoji and CJK": "S5",
}
# It spells a piece of a character as nothing, and shows no value for one, nor for an end token that is not listed.
_LLAMA_CPP_PYTHON = {
    **_MODES,
    **dict.fromkeys(("chat fragments", "legacy fragments"), "T1"),
    **dict.fromkeys(("chat ids", "legacy ids"), "T3"),
    "chat prompt_logprobs": "C5",
    "legacy twenty alternatives": "V2",
    "legacy sampled": "F5",
    "echo only": "L3",
    "choices: emoji and CJK": "S3",
}
_MLX_LM = {**_SAMPLING, **_HUNDRED, **_TOOLS, "chat schema": "F1"}
# It scores nothing, lists 11 alternatives, and its values show a bias or penalty.
_MLX_LM_WITHOUT_SCORER = {
    **_TEMPERED,
    **_CHOSEN,
    **{f"choices: {name}": "S1" for name in CHOICES},
    **{name: "L3" for name, case in CASES.items() if case.body.get("echo")},
    **{name: "V1" for name, case in CASES.items() if {"logit_bias", "presence_penalty"} & case.body.keys()},
    "mode temperature with a bias": "V7",
    "chat twenty alternatives": "C1",
    "legacy twenty alternatives": "L1",
    **dict.fromkeys(("chat prompt_logprobs", "legacy prompt_logprobs"), "C5"),
}
_NO_VALUES = {
    **{name: "L3" if case.body.get("max_tokens") == 0 else "V1" for name, case in CASES.items()},
    **{f"choices: {name}": "S1" for name in CHOICES},
    **_MODES,
    **_CHOSEN,
}

REFUSALS = {
    "engine": {},
    "engine-gpt2": {},
    "vllm": _MODES | _HUNDRED,
    "vllm-chosen-ids": _MODES | _HUNDRED,
    "vllm-middleware": _MODES | _HUNDRED,
    "vllm-processed": _HUNDRED,
    "vllm-long-lists": _MODES,
    "vllm-logits": _SAMPLING,
    "vllm-logits-capped": _NO_VALUES,
    "sglang": _SAMPLING,
    "sglang-plain": _SAMPLING | _TOOLS,  # without a parser it would write the call as content
    "sglang-0.5.20": _SAMPLING,
    "sglang-0.3.0": _SAMPLING | _TOOLS | _SAMPLED_BIAS | {"chat schema": "F1", "mode temperature with a bias": "B1"},
    "llamacpp": _SAMPLING | _TOOLS,
    "llamacpp-newest": _SAMPLING | _TOOLS,
    "ollama": _OLLAMA | _OLLAMA_WITHOUT_SCORER,
    "ollama-scorer": _OLLAMA,
    # Under llama-server the pieces themselves have no values, which is found before their lists are.
    "ollama-0.33": _OLLAMA | _OLLAMA_WITHOUT_SCORER | {"chat fragments": "V3", "legacy fragments": "V3"},
    "ollama-0.33-scorer": _OLLAMA,
    "ollama-mlx": _OLLAMA | _OLLAMA_WITHOUT_SCORER | {"chat schema": "F1"},
    "tgi-2.0.4": {
        **_TGI,
        "chat twenty alternatives": "C1",
        "legacy twenty alternatives": "L1",
        "chat prompt_logprobs": "V2",
        "choices: emoji and CJK": "S3",
        "choices: no shared token": "S5",
    },
    "tgi-3.3.7": _TGI | {"choices: emoji and CJK": "S5"},
    "tgi-long-lists": {name: clause for name, clause in _TGI.items() if name not in _HUNDRED}
    | {"choices: emoji and CJK": "S5"},
    "vllm-as-openai": _GENERIC | {"chat fragments": "T1"},
    "sglang-as-openai": _GENERIC | {"chat fragments": "V2", "legacy sampled": "T1"},
    "llama-cpp-python": _LLAMA_CPP_PYTHON,
    "mlx-lm": _MLX_LM | _MLX_LM_WITHOUT_SCORER,
    "mlx-lm-scorer": _MLX_LM,
}
