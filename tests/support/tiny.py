"""Tiny random models with real tokenizers, saved as folders. They are quick, and their output is full of fragments."""

import shutil
from importlib.resources import files

import tokenizers
import torch
import transformers

CONTEXT = 1024
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_CORPUS = ["The capital of France is Paris, one of the largest cities.\nAnswer: the cat food", "user assistant 🦙 é"]


def save_byte_level(folder):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    special = ["<|start|>", "<|end|>"]
    tokenizer.train_from_iterator(_CORPUS * 2, vocab_size=320, special_tokens=special, show_progress=False)
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.to_str()),
        bos_token=special[0],
        eos_token=special[1],
        chat_template=_TEMPLATE,
    )
    return _save(folder, fast, len(fast))


def mistral_tokenizer_file(version="tokenizer.model.v1"):
    return files("mistral_common") / "data" / version


def save_sentencepiece(folder, padding=0):
    """Mistral's vocabulary: a dummy space, byte fallback and an added start token."""
    source = folder / "source"
    source.mkdir()
    shutil.copy(mistral_tokenizer_file(), source / "tokenizer.model")
    tokenizer = transformers.LlamaTokenizer.from_pretrained(source, add_bos_token=True)
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"
    return _save(folder, tokenizer, len(tokenizer) + padding)


def _save(folder, tokenizer, size):
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=size,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=CONTEXT,
        initializer_range=0.4,  # for peaked distributions
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
