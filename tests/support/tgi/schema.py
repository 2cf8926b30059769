"""Request bodies, typed as strictly as serde types the structs of lib.rs. The wording is only close to serde's."""

import json

import numpy as np

from .errors import Malformed, NotSimulated

REQUIRED = object()
KINDS = {dict: "map", list: "sequence", str: "string", bool: "boolean", int: "integer", float: "floating point"}


def reject(path, message):
    where = f"{path}: " if path else ""
    raise Malformed(f"Failed to deserialize the JSON body into the target type: {where}{message}")


def decode(content):
    try:
        body = json.loads(content.decode())
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()  # serde takes no NaN and no lone surrogate
    except ValueError as error:
        raise Malformed(f"Failed to parse the request body as JSON: {error}", 400) from None
    return body


def typed(name, *types):
    def read(value, path):
        if type(value) not in types:
            reject(path, f"invalid type: {KINDS.get(type(value), 'null')}, expected {name}")
        return value

    return read


def integer(name, low, high):
    def read(value, path):
        if not low <= typed(name, int)(value, path) < high:
            reject(path, f"invalid value: integer `{value}`, expected {name}")
        return value

    return read


def f32(value, path):
    # Rounded before validation, so that a top_p of 0.99999999 is refused as 1.
    with np.errstate(over="ignore"):
        return float(np.float32(typed("f32", int, float)(value, path)))


def sequence(item):
    return lambda value, path: [item(v, f"{path}[{i}]") for i, v in enumerate(typed("a sequence", list)(value, path))]


def struct(**fields):
    """A field is `(reader, default)`, or a bare reader if it is an Option: only those take null."""

    def read(value, path=""):
        typed("a struct", dict)(value, path)
        result = {}
        for name, field in fields.items():
            reader, default = field if isinstance(field, tuple) else (field, None)
            if name not in value and default is REQUIRED:
                reject(path, f"missing field `{name}`")
            absent = name not in value or (value[name] is None and default is None)
            result[name] = default if absent else reader(value[name], f"{path}.{name}".lstrip("."))
        return result

    return read


string, boolean, anything = typed("a string", str), typed("a boolean", bool), lambda value, path: value
i32, u32, u64 = integer("i32", -(2**31), 2**31), integer("u32", 0, 2**32), integer("u64", 0, 2**64)
FLAG, TEXT = (boolean, False), (string, REQUIRED)


def prompts(value, path):
    if value == []:
        reject(path, "Empty array detected. Do not use an empty array for the prompt.")
    return [value] if isinstance(value, str) else sequence(string)(value, path)


def content(value, path):
    def chunk(value, path):
        kind = struct(type=TEXT)(value, path)["type"]
        if kind == "image_url":  # a text model reads the link as text
            return f"![]({struct(url=TEXT)(value.get('image_url'), path)['url']})"
        if kind != "text":
            reject(path, f"unknown variant `{kind}`, expected `text` or `image_url`")
        return struct(text=TEXT)(value, path)["text"]

    return value if isinstance(value, str) else "".join(sequence(chunk)(value, path))


class Schema:
    def __init__(self, old):
        self.old = old
        shared = {"temperature": f32, "top_p": f32, "frequency_penalty": f32, "seed": u64}
        self._parameters = struct(
            **shared,
            **dict.fromkeys(["do_sample", "watermark", "details", "decoder_input_details"], FLAG),
            best_of=u64,
            repetition_penalty=f32,
            top_k=i32,
            typical_p=f32,
            max_new_tokens=u32,
            return_full_text=boolean,
            stop=(sequence(string), []),
            truncate=u64,
            top_n_tokens=u32,
            grammar=self._grammar,
            **{} if old else {"adapter_id": string},
        )
        native = {"inputs": TEXT, "parameters": (self.parameters, self.parameters({"do_sample": True}))}
        self.generate = struct(**native)
        self.compat = struct(**native, stream=FLAG)

        shared |= {"model": TEXT if old else string, "max_tokens": u32, "stop": sequence(string), "stream": FLAG}
        self.completion = struct(**shared, prompt=(prompts, REQUIRED), suffix=string, repetition_penalty=f32)
        if not old:
            shared |= {"response_format": self._grammar, "stream_options": (struct(include_usage=FLAG), {})}
        self._chat = struct(
            **shared,
            messages=(sequence(self._message), REQUIRED),
            logit_bias=sequence(f32),
            logprobs=boolean,
            top_logprobs=u32,
            n=u32,
            presence_penalty=f32,
            tools=sequence(anything),
            tool_choice=(anything, "none" if old else "auto"),  # so 2.0.4 ignores tools that come without a choice
        )

    def parameters(self, value, path="parameters"):
        parameters = self._parameters(value, path)
        if self.old and "max_new_tokens" not in value:
            parameters["max_new_tokens"] = 100
        return parameters

    def chat(self, body):
        if not self.old and isinstance(body, dict) and "max_completion_tokens" in body:
            if "max_tokens" in body:  # the two are aliases
                reject("", "duplicate field `max_tokens`")
            body = body | {"max_tokens": body["max_completion_tokens"]}
        return self._chat(body)

    def _message(self, value, path):
        if not self.old and isinstance(value, dict) and value.get("content") is None and "tool_calls" in value:
            raise NotSimulated("tool calls in messages")
        return struct(role=TEXT, content=(content, REQUIRED))(value, path)  # the template sees no other field

    def _grammar(self, value, path):
        kind = struct(type=TEXT)(value, path)["type"]
        if kind not in (("json", "regex") if self.old else ("json", "json_object", "regex", "json_schema")):
            reject(path, f"unknown variant `{kind}`")
        return struct(type=TEXT, value=(string if kind == "regex" else anything, REQUIRED))(value, path)
