"""Generation for the test server, in steps small enough that a fault can replace exactly one."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tests.conformance import toy


@dataclass(frozen=True)
class Step:
    token: int
    value: float | None = None
    top: tuple = ()


@dataclass
class Sequence:
    prompt: list
    steps: list
    text: str
    finish: str


@dataclass
class Sampler:
    weights: int = 0
    jitter: float = 0.0  # the deviation of fresh noise on every logit
    grid: float = 0.0  # the step that logits are rounded to
    distortion: float = 0.0  # the deviation of lasting noise, as from quantized weights

    def __post_init__(self):
        self.random = np.random.default_rng(self.weights)

    def logits(self, ids, request):
        row = toy.logits(self.weights, tuple(ids)) + self.random.normal(0, self.jitter, len(toy.PIECES))
        if self.distortion:
            row = row + np.random.default_rng([99, *ids]).normal(0, self.distortion, len(row))
        return np.round(row / self.grid) * self.grid if self.grid else row

    def biased(self, row, request):
        row = row.copy()
        for key, bias in request.get("logit_bias", {}).items():
            row[int(key) if key.isdigit() else toy.PIECES.index(key.encode())] += bias
        return row

    def penalised(self, row, request, generated):
        row = row.copy()
        for token, count in Counter(generated).items():
            row[token] -= request.get("presence_penalty", 0) + request.get("frequency_penalty", 0) * count
        return row

    def truncated(self, row, request):
        order = np.argsort(-row, kind="stable")
        shares = np.exp(toy.log_softmax(row))[order]
        row = row.copy()
        row[order[shares.cumsum() - shares >= request.get("top_p", 2)]] = -np.inf
        return row

    def reported(self, row, request, generated):
        tempered = request.get("logprobs_mode") == "temperature"
        return toy.log_softmax(row / request["temperature"] if tempered else row)

    def step(self, token, values, count):
        best = [other for other in np.argsort(-values, kind="stable")[:count].tolist() if values[other] > -np.inf]
        return Step(token, float(values[token]), tuple((other, float(values[other])) for other in best))

    def steps(self, prompt, request, count, index):
        random = np.random.default_rng([request.get("seed", 0), index])
        generated, steps = [], []
        while len(steps) < request["max_tokens"] and toy.END not in generated:
            row = self.logits(prompt + generated, request)
            steered = self.penalised(self.biased(row, request), request, generated)
            if temperature := request.get("temperature", 1):
                steered = self.truncated(steered / temperature, request) + random.gumbel(size=len(row))
            token = int(steered.argmax())
            steps.append(self.step(token, self.reported(row, request, generated), count))
            generated.append(token)
            if self.stops(generated, request):
                break
        return steps

    def stops(self, generated, request):
        has_stop = any(stop in toy.decode(generated) for stop in request.get("stop", ()))
        return (has_stop and len(generated) > request.get("min_tokens", 0)) or generated[-1] in request.get(
            "stop_token_ids", ()
        )

    def generate(self, prompt, request, count, index=0):
        steps = self.steps(prompt, request, count, index)
        ids = [step.token for step in steps]
        text = whole = toy.decode(ids)
        for stop in request.get("stop", ()) if len(ids) > request.get("min_tokens", 0) else ():
            text = text.partition(stop)[0]
        return Sequence(prompt, steps, text, "stop" if text != whole or toy.END in ids else "length")

    def score(self, prompt, request, count):
        rows = (toy.log_softmax(self.logits(prompt[:position], request)) for position in range(1, len(prompt)))
        return [Step(prompt[0]), *(self.step(token, row, count) for token, row in zip(prompt[1:], rows, strict=True))]
