"""Launches of a zoo model under the flags that each backend's page lists. Flags that do not clash share a launch."""

from dataclasses import dataclass, field

from tests.launches import files

_HALF, _EIGHT_BITS = 0.02, 0.5  # the noise of a float16 cache, and of bfloat16 or 8 bits
_STEERS = {"steers": True}
_IN_ONE_RUN = {"min_tokens past a stop": "F1", "penalties": "F5"}
_NO_PARSER = {"parses_thoughts": False}


@dataclass(frozen=True)
class Launch:
    flags: str  # as in a shell, with $F for the folder of files and $M for the model's; for Ollama, Modelfile lines
    variables: dict = field(default_factory=dict)
    changes: tuple = ()  # each does to the oracle what a flag does to the model or its template
    habits: dict = field(default_factory=dict)
    refused: dict = field(default_factory=dict)  # exactly these cases, beyond the server's usual ones
    tolerance: float | None = None
    has_truth: bool = True  # no oracle follows bfloat16 into a cache of three mantissa bits, so values go unjudged
    base: str = "thinker"  # Ollama runs that on its own engine, which takes no adapter, and `pieces` on llama.cpp's
    model: str | None = None  # the name to ask for, if it is another
    seeded: bool = True  # a seed ends vLLM's CPU build when a prompt is read in several chunks
    needs_avx512: bool = False
    prefix: str = ""  # of every route
    error: str | None = None  # part of the message, where the proxy does not start
    lacks_tokenizer: bool = False


VLLM = {
    "front end": Launch(
        "--chat-template $F/brief.jinja --chat-template-content-format string --trust-request-chat-template "
        "--return-tokens-as-token-ids --enable-force-include-usage --stream-interval 3 --sse-keep-alive-interval 1 "
        "--exclude-tools-when-tool-choice-none --tool-strict-level parameter --response-role bot --tokenizer $M "
        "--disable-log-stats --no-async-scheduling --enable-chunked-prefill --max-num-batched-tokens 16 "
        "--enable-prompt-embeds --disable-sliding-window",
        changes=(files.use_template,),
        seeded=False,
    ),
    "processed": Launch(
        "--logprobs-mode processed_logprobs --no-enable-prefix-caching --generation-config vllm "
        """--override-generation-config '{"repetition_penalty": 1.3, "top_k": 3}' """
        """--default-chat-template-kwargs '{"enable_thinking": false}'""",
        changes=(files.stop_thinking,),
        habits=_STEERS,
    ),
    "logits": Launch("--logprobs-mode raw_logits --max-logprobs -1"),
    "processed logits": Launch("--logprobs-mode processed_logits --max-logprobs -1"),
    "short lists": Launch(
        """--max-logprobs 5 --model-impl transformers --hf-overrides '{"rms_norm_eps": 0.001}'""",
        changes=(files.raise_epsilon,),
        refused={"twenty alternatives": "C1"},
    ),
    "processor": Launch("--logits-processors halving:Halving", {"PLUGINS": "$F"}, habits=_STEERS),
    "processor, processed": Launch(
        "--logits-processors halving:Halving --logprobs-mode processed_logprobs", {"PLUGINS": "$F"}, habits=_STEERS
    ),
    "speculation": Launch(
        """--speculative-config '{"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 2}' """
        "--max-model-len 512 --max-num-batched-tokens 512 --max-num-seqs 4",
        refused={"ban": "B1"}
        | dict.fromkeys(("the server's defaults", "sampled", "sampled bias", "legacy sampled"), "F5"),
    ),
    "fast prefill": Launch("""--kv-sharing-fast-prefill --structured-outputs-config '{"backend": "guidance"}'"""),
    "adapter": Launch(
        "--enable-lora --lora-modules tuned=$F/lora --dtype bfloat16",
        changes=(files.apply_lora,),
        tolerance=_EIGHT_BITS,
        model="tuned",
    ),
    "8-bit cache": Launch(
        "--dtype bfloat16 --kv-cache-dtype fp8",
        changes=(files.round_cache,),
        tolerance=_EIGHT_BITS,
        has_truth=False,
        needs_avx512=True,
    ),
    "no tokenizer": Launch("--skip-tokenizer-init --tokens-only --reasoning-parser ''", lacks_tokenizer=True),
}
SGLANG = {
    "front end": Launch(
        "--chat-template $F/brief.jinja --stream-interval 3 --incremental-streaming-output --tokenizer-path $M "
        "--stream-response-default-include-usage --return-input-ids --return-output-ids --strip-thinking-cache "
        "--chunked-prefill-size 16 --enable-mixed-chunk --enable-fp32-lm-head --enable-custom-logit-processor "
        "--grammar-backend llguidance --sampling-defaults openai --allow-auto-truncate "
        "--completion-template qwen_coder",
        changes=(files.use_template,),
    ),
    "original values": Launch(
        """--disable-radix-cache --disable-overlap-schedule """
        """--default-chat-template-kwargs '{"enable_thinking": false}' """
        """--json-model-override-args '{"rms_norm_eps": 0.001}'""",
        {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1"},
        changes=(files.stop_thinking, files.raise_epsilon),
    ),
    "steered": Launch(
        """--preferred-sampling-params '{"repetition_penalty": 1.3}' --enable-strict-thinking --page-size 4""",
        habits=_STEERS,
    ),
    "deterministic": Launch("--enable-deterministic-inference --skip-server-warmup", {"DETERMINISTIC": "1"}),
    "bfloat16": Launch("--dtype bfloat16 --kv-cache-dtype bfloat16", tolerance=_EIGHT_BITS),
    "no tokenizer": Launch("--skip-tokenizer-init", lacks_tokenizer=True),
}
LLAMACPP = {
    "caches": Launch(
        "--ctx-size 1024 --parallel 4 --kv-unified --cache-reuse 4 --cache-ram 64 --context-shift --keep 4 "
        "--batch-size 32 --ubatch-size 8 --sleep-idle-seconds 1 --api-prefix /llm",
        prefix="/llm",
    ),
    "no cache": Launch("--no-cache-prompt --backend-sampling --seed 5 --no-prefill-assistant"),
    "special tokens": Launch("--special"),
    "samplers": Launch(
        "--samplers 'top_k;xtc;dry;penalties;typ_p;temperature' --temp 1.5 --top-k 3 --repeat-penalty 1.3 "
        "--presence-penalty 0.5 --dry-multiplier 0.8 --xtc-probability 0.5 --typical 0.9 --dynatemp-range 0.5 "
        "--logit-bias 13+2",
        habits=_STEERS,
    ),
    "mirostat": Launch("--mirostat 2"),
    "no end": Launch("--ignore-eos", habits=_STEERS),
    "short replies": Launch("--predict 4"),
    "stop string": Launch("--reverse-prompt ' of'", habits={"chat_stops": (" of",), "legacy_stops": (" of",)}),
    "grammar": Launch("""--grammar 'root ::= [A-Za-z ]+'""", habits=_STEERS, refused=_IN_ONE_RUN),
    "drafts": Launch("--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 4"),
    "draft model": Launch("--spec-type draft-simple --model-draft $M/model.gguf"),
    "half cache": Launch("--flash-attn on --cache-type-k f16 --cache-type-v f16", tolerance=_HALF),
    "8-bit cache": Launch("--flash-attn on --cache-type-k q8_0 --cache-type-v q8_0", tolerance=_EIGHT_BITS),
    "another model": Launch(
        "--lora $F/lora-qwen3.gguf --control-vector $F/control.gguf --rope-scaling linear --rope-scale 2 "
        "--override-kv qwen3.attention.layer_norm_rms_epsilon=float:0.001",
        changes=(files.apply_lora, files.apply_control_vector, files.halve_positions, files.raise_epsilon),
    ),
    "template": Launch(
        """--chat-template-file $F/brief.jinja --chat-template-kwargs '{"enable_thinking": false}'""",
        changes=(files.use_template, files.stop_thinking),
    ),
    "no jinja": Launch(
        "--no-jinja --chat-template chatml",
        changes=(files.use_plain_chatml,),
        habits=_NO_PARSER,
        refused={"tool call": "F1", "tools that may not be called": "F1"},
    ),
    "no reasoning": Launch("--reasoning off", changes=(files.stop_thinking,)),
    "unparsed reasoning": Launch("--reasoning-format none", habits=_NO_PARSER),
    "reasoning budget": Launch(
        "--reasoning-budget 3", habits=_STEERS, refused=_IN_ONE_RUN | {"continued message": "C6"}
    ),
    "no parser": Launch("--skip-chat-parsing", habits=_NO_PARSER),
    "several models": Launch("--model '' --models-dir $M", error="a server of one model"),
}
OLLAMA = {
    "slots": Launch(
        "",
        {
            "OLLAMA_CONTEXT_LENGTH": "512",
            "OLLAMA_NUM_PARALLEL": "2",
            "OLLAMA_KEEP_ALIVE": "1s",
        },
    ),
    "own engine": Launch("", {"OLLAMA_NEW_ENGINE": "1"}, base="pieces", changes=(files.drop_dummy_space,)),
    "8-bit cache": Launch("", {"OLLAMA_FLASH_ATTENTION": "1", "OLLAMA_KV_CACHE_TYPE": "q8_0"}, tolerance=_EIGHT_BITS),
    "parameters": Launch(
        "'PARAMETER num_ctx 256' 'PARAMETER num_predict 4' 'PARAMETER repeat_penalty 1.5' 'PARAMETER min_p 0.3' "
        "'PARAMETER seed 4'"
    ),
    "system message": Launch("'SYSTEM Be brief.'", changes=(files.use_template,)),
    "adapter": Launch("'ADAPTER $F/lora-llama.gguf'", base="pieces", changes=(files.apply_lora,)),
}
LAUNCHES = {"vllm": VLLM, "sglang": SGLANG, "llamacpp": LLAMACPP, "llamacpp-newest": LLAMACPP, "ollama": OLLAMA}
