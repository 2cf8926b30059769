"""The families: each one's published template, its delimiters as its tokenizer has them, and its servers' parsers."""

from collections.abc import Callable
from dataclasses import dataclass

from tests.families import writing


@dataclass(frozen=True)
class Family:
    template: str  # its name in the archive
    write: Callable
    vocabulary: str  # its name in the archive, or "harmony"
    special: str  # added tokens, with spaces between
    ends: str
    vllm: tuple  # the reasoning parser and the tool parser
    sglang: tuple
    plain: str = ""  # added tokens that are not special
    plain_in_gguf: str = ""  # special tokens that llama.cpp makes plain, so that its parsers see them
    start: str | None = None
    adds_start: bool = False
    thinks: bool = True
    switches: tuple = ()  # the template's variables that turn thinking on and off
    has_tools: bool = True
    model_type: str | None = None  # what switches on a server's own code for the family
    steps: int = 700  # of training; some families learn their replies in fewer


_DEEPSEEK = {
    "special": "<｜begin▁of▁sentence｜> <｜end▁of▁sentence｜>",
    "ends": "<｜end▁of▁sentence｜>",
    "start": "<｜begin▁of▁sentence｜>",
    "adds_start": True,
}

FAMILIES = {
    "channels": Family(
        "openai-gpt-oss-120b",
        writing.channels,
        "harmony",
        special="",  # the library has them
        ends="<|return|> <|endoftext|> <|call|>",
        plain_in_gguf="<|start|> <|channel|> <|constrain|> <|message|> <|end|>",
        start="<|startoftext|>",
        vllm=("openai_gptoss", "openai"),
        sglang=("gpt-oss", "gpt-oss"),
        model_type="gpt_oss",
    ),
    "opener": Family(
        "Qwen3.5-4B",
        writing.opener,
        "qwen35",
        special="<|endoftext|> <|im_start|> <|im_end|>",
        plain="<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>",
        ends="<|im_end|> <|endoftext|>",
        switches=("enable_thinking",),
        vllm=("qwen3", "qwen3_coder"),
        sglang=("qwen3", "qwen3_coder"),
        steps=450,
    ),
    "gemma": Family(
        "google-gemma-4-31B-it",
        writing.gemma,
        "gemma-4",
        special="<pad> <eos> <bos> <unk> <mask> <|tool> <tool|> <|tool_call> <tool_call|> <|tool_response> "
        '<tool_response|> <|"|> <|think|> <|channel> <channel|> <|turn> <turn|>',
        ends="<eos> <turn|> <|tool_response>",
        plain_in_gguf='<|channel> <channel|> <|tool_call> <tool_call|> <tool_response|> <|"|>',
        start="<bos>",
        adds_start=True,
        switches=("enable_thinking",),
        vllm=("gemma4", "gemma4"),
        sglang=("gemma4", "gemma4"),
    ),
    "r1": Family(
        "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
        writing.r1,
        "llama-bpe",
        **_DEEPSEEK,
        plain="<｜User｜> <｜Assistant｜> <think> </think>",
        has_tools=False,  # the template shows none, and a distil's vocabulary has no delimiters for calls
        vllm=("deepseek_r1", None),
        sglang=("deepseek-r1", None),
        steps=450,
    ),
    "deepseek": Family(
        "deepseek-ai-DeepSeek-V3.1",
        writing.deepseek,
        "llama-bpe",
        **_DEEPSEEK,
        plain="<｜User｜> <｜Assistant｜> <think> </think> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> "
        "<｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁output▁begin｜> <｜tool▁output▁end｜> <｜tool▁sep｜>",
        switches=("thinking", "enable_thinking"),
        vllm=("deepseek_v3", "deepseek_v31"),
        sglang=("deepseek-v3", "deepseekv31"),
        steps=450,
    ),
    "llama": Family(
        "meta-llama-Llama-3.1-8B-Instruct",
        writing.llama,
        "llama-bpe",
        special="<|begin_of_text|> <|end_of_text|> <|start_header_id|> <|end_header_id|> <|eom_id|> <|eot_id|> "
        "<|python_tag|>",
        ends="<|eot_id|> <|end_of_text|> <|eom_id|>",
        start="<|begin_of_text|>",
        adds_start=True,
        thinks=False,
        vllm=(None, "llama3_json"),
        sglang=(None, "llama3"),
    ),
    "glm": Family(
        "GLM-4.7-Flash",
        writing.glm,
        "llama-bpe",
        special="<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
        plain="<think> </think> <tool_call> </tool_call> <tool_response> </tool_response> "
        "<arg_key> </arg_key> <arg_value> </arg_value>",
        ends="<|endoftext|> <|user|> <|observation|>",
        switches=("enable_thinking",),
        vllm=("glm45", "glm47"),
        sglang=("glm45", "glm47"),
    ),
    "mistral": Family(
        "mistralai-Ministral-3-14B-Reasoning-2512",
        writing.mistral,
        "llama-bpe",
        special="<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] "
        "[TOOL_CALLS] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [ARGS] [CALL_ID] [THINK] [/THINK]",
        ends="</s>",
        start="<s>",
        adds_start=True,
        vllm=("mistral", "mistral"),
        sglang=("mistral", "mistral"),
    ),
    "kimi": Family(
        "moonshotai-Kimi-K2",
        writing.kimi,
        "qwen35",
        special="[BOS] [EOS] <|im_end|> <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|>",
        plain="<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|>",
        ends="<|im_end|>",
        start="[BOS]",
        thinks=False,
        vllm=(None, "kimi_k2"),
        sglang=(None, "kimi_k2"),
        steps=450,
    ),
}
