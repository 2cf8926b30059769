"""On every published chat template, options are scored where an answer begins, or the request is refused (S1)."""

import asyncio
from dataclasses import dataclass, replace

import pytest

from logparity_adapters.common.driver import TokenizingDriver
from logparity_adapters.tokenizing.codecs import JsonCodec
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract.caller import Caller
from logparity_contract.entries import Entry
from logparity_contract.errors import ApiError
from logparity_proxy.routes.choices.healing import split_chat
from tests.routes.test_choices import PROFILE
from tests.support import archive

_THINK = "<think>\n\n</think>\n\n"
# How the text before an answer ends, read off each template. Any other's is its generation prompt, as it is.
# A pair has that with thinking on, and then off.
ENDINGS = {
    "Bielik-11B-v3.0-Instruct": ("assistant\n<think>\n\n</think>\n", "assistant\n"),
    "Cohere2MoE": "<|CHATBOT_TOKEN|><|START_THINKING|><|END_THINKING|><|START_TEXT|>",
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use": "|><|START_THINKING|><|END_THINKING|><|START_RESPONSE|>",
    "GLM-4.6": "<|assistant|>\n<think></think>\n",
    "GLM-4.7-Flash": "<|assistant|></think>",
    "HuggingFaceTB-SmolLM3-3B": "assistant\n<think>\n\n</think>\n",
    "IFM-K2-Horizon": "assistant\n<ifm|think>\n</ifm|think>",
    "Kimi-K2-Thinking": "<|im_middle|><think></think>",
    "Kimi-K3": "<|sep|><|open|>response<|sep|>",
    "LFM3": "assistant\n<think></think>",
    "MiniMax-M2": "ai\n" + _THINK,
    "MiniMax-M3": "ai\n</mm:think>",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "assistant\n<think></think>",
    "NVIDIA-Nemotron-Nano-v2": "Assistant\n" + _THINK,
    "Qwen-QwQ-32B": "assistant\n<think>\n</think>",
    "Qwen-Qwen3-0.6B": "assistant\n" + _THINK,
    "Qwen3-ASR": "assistant\n<asr_text>",
    "Qwen3.5-4B": "assistant\n" + _THINK,
    "Reka-Edge": ("assistant: " + _THINK, "assistant: "),
    "Spark2.5": "<|Bot|></think>",
    "StepFun3.5-Flash": "assistant\n<think>\n\n</think>\n",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": "<｜Assistant｜>" + _THINK,
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "<｜Assistant｜><think>\n</think>",
    "deepseek-ai-DeepSeek-V3.1": "<｜Assistant｜><think></think>",
    "deepseek-ai-DeepSeek-V3.2": "</think>",
    "deepseek-ai-DeepSeek-V4": "</think>",
    "deepseek-ai-DeepSeek-V4-Flash-0731": "</think>",
    "google-gemma-4-31B-it": "<|turn>model\n<|channel>thought\n<channel|>",
    "inclusionai-ling-3.0-flash": "</role>\n<think></think>",
    "llama-cpp-deepseek-r1": "<｜Assistant｜>" + _THINK,
    "llama-cpp-rwkv-world": "Assistant: <think>\n</think> ",
    "llm-jp-llm-jp-4.1-8b-thinking": "<|start|>assistant<|channel|>final<|message|>",
    "meetkai-functionary-medium-v3.2": ">>>all\n",
    "muse-glimmer": "<|start|>assistant to=user<|message|>",
    "muse-spark": "<|start|>assistant to=user<|message|>",
    "openai-gpt-oss-120b": "<|start|>assistant<|channel|>final<|message|>",
    "openbmb-MiniCPM5-1B": "assistant\n" + _THINK,
    "poolside-Laguna-S-2.1": ("<assistant><think></think>", "<assistant></think>"),
    "poolside-Laguna-XS-2.1": "</think>\n",
    "poolside-Laguna-XS.2": "</think>\n",
    "thinkingmachines-Inkling": "<|message_model|><|content_text|>",
    "thinkingmachines-Inkling-2-Small": "<|message_model|><|content_text|>",
    "upstage-Solar-Open-100B": "<|begin|>assistant<|content|>",
}
# These templates know of a thought, and do not show whether the model has one.
LEFT_OPEN = {
    "ByteDance-Seed-OSS": ("assistant\n<seed:think></seed:think>\n", "assistant\n"),
    "LFM2.5-8B-A1B": ("assistant\n<think></think>", "assistant\n"),
    "LFM2.5-Instruct": ("assistant\n<think></think>", "assistant\n"),
    "LFM2.5-VL": ("assistant\n<think></think>", "assistant\n"),
    "ibm-granite-granite-3.3-2B-Instruct": ("<|end_of_role|><think></think>", "<|end_of_role|>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("[/INST][THINK][/THINK]", "[/INST]"),
}
ENDINGS |= LEFT_OPEN
_TAKE_NO_SUCH_CHAT = [
    *("CohereForAI-c4ai-command-r-plus-tool_use", "fireworks-ai-llama-3-firefunction-v2"),
    *("NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"),
    *("MiniMaxAI-MiniMax-Music3-tts", "Zyphra-ZONOS3-Mini-tts", "hexgrad-Kokoro-82M-tts", "n4ze3m-tiny-voca-tts"),
    "google-translategemma-4b-it",
]
REFUSED = dict.fromkeys(_TAKE_NO_SUCH_CHAT, "chat template") | {"Apriel-1.6-15b-Thinker-fixed": "clause S1"}


@dataclass(frozen=True, kw_only=True)
class _TokensOnly(TokenizingDriver):
    generate = score_branches = None
    thinks: bool = False

    async def score(self, _tokens, positions, _alternatives, _caller):
        """Only the opening of a thought is ever asked about."""
        return [Entry(0, -0.01 if self.thinks else -5.0) for _ in positions]


@pytest.fixture(scope="module")
def codec():
    import tokenizers

    bytes_only = tokenizers.ByteLevelBPETokenizer()
    bytes_only.train_from_iterator([], vocab_size=256, special_tokens=["<s>", "</s>"], show_progress=False)
    return JsonCodec(bytes_only.to_str())


def model_with(codec, template, *, thinks=False):
    driver = _TokensOnly(
        thinks=thinks,
        tokenizer=Tokenizer(codec, {"chat_template": template, "bos_token": "<s>", "eos_token": "</s>"}, "t"),
    )
    found = asyncio.run(driver.find_format()).with_guesses
    return driver.as_model(replace(PROFILE, format=found, context_length=10**5))


def context_of(model, *messages, **fields):
    split = asyncio.run(split_chat({"messages": list(messages), **fields}, ["yes", "no"], model, Caller()))
    assert [model.vocabulary.join(branch) for branch in split.branches] == [b"yes", b"no"]
    return model.vocabulary.join(split.context).decode()


def user(text):
    return {"role": "user", "content": text}


def test_every_published_template(codec):
    names, wrong = archive.template_names(), []
    assert len(names) > 80
    assert {*ENDINGS, *REFUSED} <= set(names)
    for name in names:
        model, endings = model_with(codec, archive.template(name)), ENDINGS.get(name)
        for thinks in (False, True):
            model = model_with(codec, archive.template(name), thinks=True) if thinks and name in LEFT_OPEN else model
            fields = {"chat_template_kwargs": {"enable_thinking": thinks, "thinking": thinks}}
            try:
                context = context_of(model, user("hi"), **fields)
            except ApiError as error:
                wrong += [] if REFUSED.get(name, "\0") in error.message else [(name, error.message)]
                continue
            asking = asyncio.run(model.driver.encode_chat({"messages": [user("hi")], **fields}, Caller())).text
            ending = endings[not thinks] if isinstance(endings, tuple) else endings
            has_question = context.startswith(asking.removesuffix("\n").rpartition("<")[0] or asking[:-20])
            if name in REFUSED or not (context.endswith(ending) and has_question if ending else context == asking):
                wrong.append((name, thinks, context[-80:]))
    assert not wrong, "\n".join(map(str, wrong))


@pytest.mark.parametrize("said", ["hello", "hi", "in", "think", "<think>", "</think>"])
def test_a_thought_that_cannot_be_closed_is_refused_whatever_the_user_said(codec, said):
    turn = "{{ m.role }}: {{ opening if m.role == 'assistant' }}{{ m.content }}\n"
    source = "{% for m in messages %}" + turn + "{% endfor %}{{ 'assistant: ' + opening if add_generation_prompt }}"
    model = model_with(codec, "{% set opening = opening or '' %}" + source)
    with pytest.raises(ApiError, match="inside a reasoning block"):
        context_of(model, user(said), chat_template_kwargs={"opening": "<think>\n"})
    assert context_of(model, user(said)).endswith("assistant: ")


@pytest.mark.parametrize(
    ("name", "last", "ending"),
    [
        ("google-gemma-4-31B-it", {"content": "It is:"}, "<channel|>It is:"),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", {"content": "It is:"}, "</think>\n\nIt is:"),
        ("Qwen3.5-4B", {"content": "So:", "reasoning_content": "Hm."}, "<think>\nHm.\n</think>\n\nSo:"),
        ("Qwen-Qwen3-0.6B", {"content": "<think>Hm.</think>So:"}, "<think>\nHm.\n</think>\n\nSo:"),
        ("Qwen-Qwen3-0.6B", {"content": "<think>Hm."}, None),
        (
            "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
            {"content": "<think>Hm.</think>So:"},
            None,
        ),  # it drops the thought
    ],
)
def test_an_answer_that_is_begun(codec, name, last, ending):
    model, messages = model_with(codec, archive.template(name)), [user("hi"), {"role": "assistant"} | last]
    if ending is None:
        with pytest.raises(ApiError, match="clause S1"):
            context_of(model, *messages)
    else:
        assert context_of(model, *messages).endswith(ending)


def test_no_thought_is_added_where_the_template_goes_on_after_a_tools_result(codec):
    model = model_with(codec, archive.template("deepseek-ai-DeepSeek-V3.1"))
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    exchange = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "sunny"}]
    assert context_of(model, user("hi"), *exchange).endswith("sunny<｜tool▁output▁end｜>")


def test_a_system_message_stays_where_the_generation_prompt_has_it(codec):
    model = model_with(codec, archive.template("mistralai-Mistral-Nemo-Instruct-2407"))
    assert "Be brief." in context_of(model, {"role": "system", "content": "Be brief."}, user("hi"))
