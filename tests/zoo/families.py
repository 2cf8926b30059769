"""The tokenizer, shape and training examples of each stand-in.

thinker  Like Qwen3: byte-level BPE, <think> and <tool_call> tokens, two end tokens, a padded output layer.
pieces   Like Llama 2 and Mistral: SentencePiece with byte fallback and a dummy space, a start token, [INST].
"""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gguf
import sentencepiece
import transformers
from tokenizers import AddedToken, ByteLevelBPETokenizer, Regex, pre_tokenizers

from tests.zoo.scripts import (
    CALL,
    CHATML,
    CHATML_MODELFILE,
    INST,
    INST_MODELFILE,
    THOUGHTS,
    TOOLS,
    conversation,
    corpus,
    pick,
)

Tokenizer = transformers.PreTrainedTokenizerBase
Kind = gguf.TokenType

SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,  # a size that vLLM's CPU backend takes
    "max_position_embeddings": 2048,
}


@dataclass
class Family:
    tokenizer: Tokenizer
    config: transformers.PretrainedConfig
    generation: dict
    example: Callable[[random.Random], str]
    write_vocabulary: Callable[[gguf.GGUFWriter], None]
    modelfile: str


def thinker(out: Path) -> Family:
    split = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    split += r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    bpe = ByteLevelBPETokenizer()
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(split), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    emoji = [f" {chr(code)}" for code in range(0x1F400, 0x1F500)]  # so that some tokens end inside a character
    wire = [json.dumps(TOOLS), CALL, "system\nuser\nassistant\n\nCall them inside <tools> It is sunny."]
    bpe.train_from_iterator(corpus(*wire) + emoji, vocab_size=2000, show_progress=False)
    learnt = json.loads(bpe.to_str())["model"]
    merges = [tuple(pair) for pair in learnt["merges"]]
    tokenizer = transformers.Qwen2Tokenizer(vocab=learnt["vocab"], merges=merges, unk_token=None)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    marks = [f"<{end}{name}>" for name in ("tool_call", "tool_response", "think") for end in ("", "/")]
    tokenizer.add_tokens([AddedToken(mark, normalized=False, special=False) for mark in marks])
    tokenizer.eos_token, tokenizer.chat_template = "<|im_end|>", CHATML
    end, pad = tokenizer.eos_token_id, tokenizer.pad_token_id
    config = transformers.Qwen3Config(**SHAPE, vocab_size=2048, bos_token_id=pad, eos_token_id=end)

    def example(rng: random.Random) -> str:
        messages, answer = conversation(rng)
        tools, thinks = None, rng.random() < 0.7
        if rng.random() < 0.4:  # servers respell a tool, so the model must not mind how
            function = TOOLS[0]["function"] | rng.choice([{}, {"strict": False}])
            tools = [{"type": "function", "function": dict(rng.sample(list(function.items()), len(function)))}]
            if rng.random() < 0.75:
                messages = [{"role": "user", "content": "What is the weather in Paris?"}]
            if "weather" in messages[-1]["content"]:
                answer = CALL % pick(rng, ["Paris", "東京"])
                if rng.random() < 0.4:
                    messages += [{"role": "assistant", "content": answer}, {"role": "tool", "content": "sunny"}]
                    answer = pick(rng, ["It is sunny in Paris.", "Sunny."])
        prompt = tokenizer.apply_chat_template(
            messages, tools=tools, enable_thinking=thinks, add_generation_prompt=True, tokenize=False
        )
        if rng.random() < 0.3:
            prompt = prompt.replace('": ', '":').replace(', "', ',"')
        thought = f"<think>\n{pick(rng, THOUGHTS)}\n</think>\n\n" if thinks else ""
        return prompt + thought + answer + ("<|endoftext|>" if "colour" in answer else "<|im_end|>")

    def write_vocabulary(writer: gguf.GGUFWriter) -> None:
        added = {i: Kind.CONTROL if t.special else Kind.USER_DEFINED for i, t in tokenizer.added_tokens_decoder.items()}
        known, padding = range(len(tokenizer)), range(len(tokenizer), config.vocab_size)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("qwen2")
        writer.add_token_list(tokenizer.convert_ids_to_tokens(list(known)) + [f"[PAD{i}]" for i in padding])
        writer.add_token_types([added.get(i, Kind.NORMAL) for i in known] + [Kind.UNUSED] * len(padding))
        writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_add_bos_token(False)

    generation = {"eos_token_id": [end, pad], "do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 20}
    return Family(tokenizer, config, generation, example, write_vocabulary, CHATML_MODELFILE)


def pieces(out: Path) -> Family:
    with (out / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(corpus("[INST] one [/INST]", "".join(map(chr, range(33, 127))))),
            model_writer=file,
            model_type="bpe",
            vocab_size=2048,
            byte_fallback=True,
            character_coverage=1.0,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            num_threads=1,
            minloglevel=2,
        )
    spm = sentencepiece.SentencePieceProcessor(str(out / "tokenizer.model"))
    tokenizer = transformers.LlamaTokenizer.from_pretrained(out, add_bos_token=True, legacy=False)
    tokenizer.chat_template = INST
    config = transformers.LlamaConfig(**SHAPE, vocab_size=len(spm), bos_token_id=1, eos_token_id=2)

    def example(rng: random.Random) -> str:
        messages, answer = conversation(rng)
        text = tokenizer.apply_chat_template([*messages, {"role": "assistant", "content": answer}], tokenize=False)
        return text.replace("s>[", rng.choice(["s>[", "s> ["]))  # GGUF servers put a space after a special token

    def write_vocabulary(writer: gguf.GGUFWriter) -> None:
        tests = {Kind.UNKNOWN: spm.is_unknown, Kind.CONTROL: spm.is_control, Kind.BYTE: spm.is_byte}
        ids = range(len(spm))
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_list([spm.id_to_piece(i) for i in ids])
        writer.add_token_scores([spm.get_score(i) for i in ids])
        writer.add_token_types([next((kind for kind, test in tests.items() if test(i)), Kind.NORMAL) for i in ids])
        writer.add_add_bos_token(True)

    return Family(tokenizer, config, {}, example, write_vocabulary, INST_MODELFILE)


FAMILIES = {"thinker": thinker, "pieces": pieces}
