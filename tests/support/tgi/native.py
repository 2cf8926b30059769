"""TGI's own routes (server.rs, infer/mod.rs). A handler returns a response, or the events of a stream."""

import asyncio
import itertools
import random
import re
from concurrent.futures import ThreadPoolExecutor

from starlette.responses import JSONResponse

from . import sampling
from .errors import Refused, require
from .schema import Schema
from .shard import Shard
from .validation import validate

IMAGE = re.compile(r"!\[\]\(([^)]*)\)")


def headers(characters, prompt_tokens, generated_tokens):
    return {
        "x-compute-type": "gpu+optimized",
        "x-compute-characters": str(characters),
        "x-prompt-tokens": str(prompt_tokens),
        "x-generated-tokens": str(generated_tokens),
    }


class Native:
    def __init__(self, model, tokenizer, settings):
        self.tokenizer = tokenizer
        self.settings = settings
        self.schema = Schema(settings.old)
        self.shard = Shard(model, tokenizer, settings)
        self._worker = ThreadPoolExecutor(1)

    async def generate(self, body):
        return await self._respond(**self.schema.generate(body), wrap=lambda reply: reply)

    async def generate_stream(self, body):
        return self.stream(**self.schema.generate(body))

    async def compat(self, body):
        request = self.schema.compat(body)
        inputs, p = request["inputs"], request["parameters"]
        p = p | {"return_full_text": p["return_full_text"] is not False}  # on by default on this route alone
        return self.stream(inputs, p) if request["stream"] else await self._respond(inputs, p, lambda reply: [reply])

    async def tokenize(self, body):
        return JSONResponse(self.tokens(self.schema.generate(body)["inputs"]))

    def tokens(self, text, add_special_tokens=True):
        text = self._with_images(text)
        encoding = self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens)
        offsets = [0, *itertools.accumulate(len(character.encode()) for character in text)]
        data, tokens = text.encode(), []
        for id, (first, last) in zip(encoding.ids, encoding.offsets, strict=True):
            start, stop = offsets[first], offsets[last]
            # Rust's offsets count bytes, but 2.0.4 slices characters with them.
            piece = text[start:stop] if self.settings.old else data[start:stop].decode()
            tokens.append({"id": id, "text": piece, "start": start, "stop": stop})
        return tokens

    def _with_images(self, text):
        """validation.rs puts placeholders for each. Nothing is fetched here, and the model reads them as text."""
        if not self.settings.reads_images:
            return text
        for address in IMAGE.findall(text):
            require(address.startswith(("http://", "https://", "data:")), f"invalid image content: ![]({address})")
        return IMAGE.sub("<image>" * 4, text)

    def start(self, inputs, p, add_special_tokens=True):
        """Validate now. Return the prompt's length and the steps, which run only as they are asked for."""
        seeded = p if p["seed"] is not None else p | {"seed": random.getrandbits(64)}

        def schedule(inputs):
            inputs = self._with_images(inputs)
            counted = len(self.tokenizer.backend_tokenizer.encode(inputs, add_special_tokens=add_special_tokens))
            length, now, wanted = validate(self.settings, inputs, counted, p)
            literals = p["grammar"] and sampling.literals(p["grammar"])
            ids = self.shard.encode(inputs, add_special_tokens, p["truncate"])
            return length, wanted, self.shard.generate(ids, seeded, now, literals)

        async def rounds(steps):
            text = ""
            for count in itertools.count(1):
                step = await asyncio.get_running_loop().run_in_executor(self._worker, next, steps)
                text += step.text or ""
                if step.finish_reason == "length" and count < wanted:
                    # 3.3.7 resubmits the text with the same parameters, so a round can overshoot what was
                    # wanted. A round that would not be valid ends the reply early, with no error.
                    try:
                        steps = schedule(inputs + text)[2]
                        step.finish_reason = None
                    except Refused:
                        pass
                step.text = (inputs if p["return_full_text"] else "") + text if step.finish_reason else None
                yield count, step
                if step.finish_reason:
                    return

        length, wanted, steps = schedule(inputs)
        return length, rounds(steps)

    async def collect(self, steps):
        """The text and the details of a whole reply."""
        steps = [step async for _, step in steps]
        details = summary(len(steps), steps[-1])
        details["prefill"] = next((step.prefill for step in reversed(steps) if step.prefill), [])  # the last round's
        details["tokens"] = [step.token for step in steps]
        if any(step.top_tokens for step in steps):
            details["top_tokens"] = [step.top_tokens for step in steps]
        return steps[-1].text, details

    def stream(self, inputs, parameters, add_special_tokens=True):
        """A refusal is the only event, under HTTP 200."""

        async def events(length, steps):
            async for index, step in steps:
                details = None
                if step.finish_reason and parameters["details"]:
                    details = summary(index, step) | ({} if self.settings.old else {"input_length": length})
                top = {"top_tokens": step.top_tokens} if step.top_tokens else {}
                yield {"index": index, "token": step.token, **top, "generated_text": step.text, "details": details}

        async def refusal(body):
            yield body

        try:
            unsupported = "is not supported when streaming tokens"
            require(parameters["best_of"] in (None, 1), f"`best_of` != 1 {unsupported}")
            require(not parameters["decoder_input_details"], f"`decoder_input_details` == true {unsupported}")
            return events(*self.start(inputs, parameters, add_special_tokens))
        except Refused as error:
            return refusal(error.body)

    async def _respond(self, inputs, parameters, wrap):
        length, steps = self.start(inputs, parameters)
        text, details = await self.collect(steps)
        reply = {"generated_text": text}
        if parameters["details"] or parameters["decoder_input_details"]:
            reply["details"] = details
        return JSONResponse(wrap(reply), headers=headers(len(inputs), length, details["generated_tokens"]))


def summary(count, step):
    return {"finish_reason": step.finish_reason, "generated_tokens": count, "seed": step.seed}
