"""The runner of safetensors models (x/mlxrunner/pipeline.go), on transformers.

It reads neither `stop` nor `format`, and does not count the end token. Of sampling only the temperature, `top_k` and
`top_p` are simulated (x/mlxrunner/sample/sample.go).
"""

import codecs

import tokenizers
import torch
from transformers.utils import cached_file

from tests.support.oracle import Oracle

from .errors import Failure

codecs.register_error("as_go_does", lambda error: ("\ufffd", error.start + 1))  # one for each stray byte


class Mlx:
    format = "safetensors"
    template = "{{ .Prompt }}"
    context_length = 2048

    def __init__(self, name):
        self._model = Oracle(name)
        self._tokenizer = tokenizers.Tokenizer.from_file(cached_file(name, "tokenizer.json"))
        config = self._model.model.config
        kind = config.model_type  # x/server/show.go: nothing of the tokenizer is shown
        self.info = {"general.architecture": kind, f"{kind}.vocab_size": config.vocab_size}

    async def render(self, request, options):
        return self._model.render({"messages": request["messages"]})

    async def chat(self, request, options):
        async for part in self.generate(request | {"prompt": await self.render(request, options)}, options):
            yield {"message": {"role": "assistant", "content": part.pop("response")}} | part

    async def generate(self, request, options):
        prompt = self._tokenizer.encode(request["prompt"]).ids
        if (room := self.context_length - len(prompt)) <= 0:
            raise Failure(400, f"input length ({len(prompt)} tokens) exceeds the model's maximum context length")
        limit = min(options["num_predict"], room) if options["num_predict"] > 0 else room
        generator = torch.Generator().manual_seed(options["seed"])
        decoder = codecs.getincrementaldecoder("utf-8")("as_go_does")
        written, held = [], []
        while len(written) < limit:
            row = self._model.logprobs(prompt + written)[-1]
            token = self._pick(row, options, generator)
            if token == self._model.tokenizer.eos_token_id:
                break
            written.append(token)
            others = [self._entry(other, row) for other in row.topk(request.get("top_logprobs", 0)).indices.tolist()]
            held.append(self._entry(token, row) | ({"top_logprobs": others} if others else {}))
            if text := decoder.decode(self._model.pieces[token]):
                yield {"response": text} | ({"logprobs": held} if request.get("logprobs") else {})
                held = []
        counts = {"prompt_eval_count": len(prompt), "eval_count": len(written)}
        yield {"response": "", "done": True, "done_reason": "length" if len(written) == limit else "stop", **counts}

    def _entry(self, token, row):
        return {"token": self._model.pieces[token].decode(errors="as_go_does"), "logprob": float(row[token])}

    def _pick(self, row, options, generator):
        if not options["temperature"]:
            return int(row.argmax())
        sampling = {"temperature": options["temperature"], "top_k": options["top_k"], "top_p": options["top_p"] or 1}
        odds = self._model.sampling_logits(row, sampling, []).softmax(-1)
        return int(torch.multinomial(odds, 1, generator=generator))
