"""Loads a model and its tokenizer by name or from a folder."""

from typing import Any

import torch
import transformers

from logparity_contract.errors import SetupError
from logparity_engine.network import Network


def load(name: str, tokenizer_name: str | None = None) -> tuple[Network, Any]:
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name or name, trust_remote_code=False)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise SetupError(f"Cannot load {name!r} as a causal language model; check --model. {reason}") from error
    return Network(model.to("cuda" if torch.cuda.is_available() else "cpu")), tokenizer
