"""The launcher's options, and what /info tells of them."""

from dataclasses import dataclass, field

VERSIONS = ("2.0.4", "3.3.7")
MAX_BEST_OF = 2
MAX_STOP_SEQUENCES = 4
MAX_CLIENT_BATCH_SIZE = 4


@dataclass(frozen=True)
class Settings:
    version: str
    model_id: str
    max_top_n_tokens: int = 5
    max_input_tokens: int = 2047
    max_total_tokens: int = 2048
    enable_prefill_logprobs: bool = False  # 2.0.4 has no such flag, and always scores the prompt when asked
    api_key: str | None = None
    flash: bool = True  # False acts as models/causal_lm.py, whose top_tokens are raw
    lora_adapters: dict = field(default_factory=dict)  # by name, a model with the adapter merged in
    reads_images: bool = False  # as for a vision model, whose router finds them in any text
    has_neighbour: bool = False  # a float16 model, with another client's top_p in every batch
    is_encoder_decoder: bool = False  # only in what it lists as the prompt: models/seq2seq_lm.py
    round_tokens: int = 1024  # a constant in TGI; lower it to reach a second round quickly

    def __post_init__(self):
        if self.version not in VERSIONS:
            raise ValueError(f"version must be one of {VERSIONS}")
        if self.old and self.api_key:
            raise ValueError("TGI 2.0.4 has no --api-key")

    @property
    def old(self):
        return self.version == "2.0.4"

    def info(self):
        shared = {
            "model_id": self.model_id,
            "model_sha": None,
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": 128,
            "max_best_of": MAX_BEST_OF,
            "max_stop_sequences": MAX_STOP_SEQUENCES,
            "max_total_tokens": self.max_total_tokens,
            "validation_workers": 2,
            "max_client_batch_size": MAX_CLIENT_BATCH_SIZE,
            "router": "text-generation-router",
            "sha": None,
            "docker_label": None,
        }
        if not self.old:
            # The tag was cut without a bump in Cargo.toml.
            return shared | {"version": "3.3.6-dev0", "max_input_tokens": self.max_input_tokens}
        return shared | {
            "version": "2.0.4",
            "max_input_length": self.max_input_tokens,
            "model_dtype": "torch.float32",
            "model_device_type": "cuda" if self.flash else "cpu",
            "waiting_served_ratio": 0.3,
            "max_batch_total_tokens": max(16000, self.max_total_tokens),
            "max_waiting_tokens": 20,
            "max_batch_size": None,
        }
