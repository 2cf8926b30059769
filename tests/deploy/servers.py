"""Stand-ins for the model servers, which need a GPU."""

from starlette.responses import Response

from tests.support import tgi
from tests.support.simulated_sglang import SimulatedSglang
from tests.support.tiny import CONTEXT


class Aliased(SimulatedSglang):
    """Serves under an alias, and reports no name or path that leads to the tokenizer."""

    def __init__(self, oracle, name, key):
        super().__init__(oracle, key=key)
        self.name = name

    async def __call__(self, scope, receive, send):
        await (Response() if scope["path"] == "/health" else super().__call__)(scope, receive, send)

    async def _answer(self, path, body):
        if path == "/v1/models":
            return {"data": [{"id": self.name, "object": "model", "owned_by": "sglang", "max_model_len": CONTEXT}]}
        return {"model_path": self.name} if path == "/get_model_info" else await super()._answer(path, body)


def flags_of(container):
    return dict(word[2:].partition("=")[::2] for word in container.command if word.startswith("--"))


def stand_in(backend, container, oracle):
    """Takes its name, key and limits from the server's container. vLLM has no simulator, so SGLang's plays it."""
    flags = flags_of(container)
    if backend != "tgi":
        key = container.env["VLLM_API_KEY"] if backend == "vllm" else flags["api-key"]
        return Aliased(oracle, flags["served-model-name"], key)
    return tgi.create_app(
        *tgi.load(oracle.name),
        version="3.3.7",
        model_id=flags["model-id"],
        api_key=container.env["API_KEY"],
        max_top_n_tokens=int(flags["max-top-n-tokens"]),
        enable_prefill_logprobs="enable-prefill-logprobs" in flags,
        max_input_tokens=CONTEXT - 1,
        max_total_tokens=CONTEXT,
    )
