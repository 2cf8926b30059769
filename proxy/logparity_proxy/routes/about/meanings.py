"""The words of the OpenAPI document: the fields that OpenAI's own reference does not explain, and the replies."""

from logparity_contract import paths
from logparity_contract.entries import Json
from logparity_contract.profile import UNSTATED_CONTEXT

FIELDS = {
    "model": "Left out, the proxy's default model",
    "prompt": "The text that the model reads, without a chat template",
    "messages": "A conversation, which is put into the model's chat template",
    "logprobs": "In chat, whether to give logprobs. In completions, how many alternatives each token has.",
    "top_logprobs": "How many of the most likely tokens to list",
    "echo": "Put the prompt before the reply, with a logprob for each of its tokens",
    "logit_bias": "From a token's id, or its text, to a number from -100 to 100",
    "logprobs_mode": "`raw` is the model's own distribution, `temperature` that at the request's temperature, and "
    "`sampling` the one that the token was drawn from",
    "logprobs_timing": "Whether a stream's text waits for logprobs that must be measured again",
    "logprob_token_ids": "List these tokens at each position, in place of the most likely",
    "prompt_logprobs": "Score the prompt too, with this many alternatives, in vLLM's shape",
    "return_token_ids": "Add the ids of the prompt and of the sampled tokens",
    "return_tokens_as_token_ids": "Spell each token as `token_id:N`",
    "chat_template_kwargs": "Variables for the chat template, such as `enable_thinking`",
    "continue_final_message": "Go on with a last message of the assistant's",
    "add_generation_prompt": "Open the assistant's turn after the messages",
    "add_special_tokens": "Add the tokenizer's start token, if it has one",
    "cache_salt": "Requests with different salts share nothing in the server's cache",
    "options": "The texts to score, each as it would follow the prompt",
    "terminator": "Text that is scored after each option, so that `cat` is not credited with `cats`",
    "normalize": "How options of different lengths are compared",
    "baseline_prompt": "For `unconditional`: each option's logprob after this text is subtracted",
    "literal": "From `prompt`, `messages[0]` and the like to spans of characters in which no control token is read",
    "think": "Have the model reason first: `true`, or `max_tokens`, `temperature`, `top_p`, `seed` and `samples`",
    "reasoning_effort": "For the chat template, as in chat",
    "field_probabilities": "In chat, add the probabilities of each enum and boolean under the JSON schema or the tools",
    "questions": "What is asked about the input. Each is answered by itself.",
    "state": "The input: text, an object or an array",
    "orders": "In how many orders a question's choices are asked, at most",
    "calibrations": "Contents of files from `logparity calibrate`, in place of the proxy's own",
    "return_token_strs": "Add each token's text",
    "tokens": "Token ids",
    "label_token_ids": "The tokens whose probabilities are wanted",
    "items": "Each is joined to `query`, and scored by itself",
}

_TEXT, _NUMBER, _INTEGER = {"type": "string"}, {"type": "number"}, {"type": "integer"}


def _list(item: Json, description: str | None = None) -> Json:
    return {"type": "array", "items": item} | ({"description": description} if description else {})


def _object(**fields: Json) -> Json:
    return {"type": "object", "properties": fields}


def _meaning(schema: Json, description: str) -> Json:
    return schema | {"description": description}


# Where validation has already changed a field's form, or one route gives it another meaning.
OVERRIDES: dict[tuple[str, str], Json] = {
    (paths.COMPLETIONS, "prompt"): {"anyOf": [_TEXT, _list(_TEXT), _list(_INTEGER), _list(_list(_INTEGER))]},
    (paths.COMPLETIONS, "stop"): {"anyOf": [_TEXT, _list(_TEXT)]},
    (paths.CHAT, "echo"): {"type": "boolean", "description": "vLLM's. With logprobs, use `prompt_logprobs` instead."},
    (paths.CHAT, "stop"): {"anyOf": [_TEXT, _list(_TEXT)]},
}

_TOKEN = _object(id=_INTEGER, token=_TEXT, bytes={"type": ["array", "null"], "items": _INTEGER}, logprob=_NUMBER)
_OPTION = _object(
    index=_INTEGER,
    text=_TEXT,
    probability=_meaning(_NUMBER, "Its share among the options"),
    logprob=_meaning(_NUMBER, "The sum over its tokens, with `healed`"),
    counted_logprob=_meaning(_NUMBER, "What `probability` is made from: without longer options that begin with it"),
    uncounted=_meaning(_NUMBER, "The most probability that other spellings of the terminator could add"),
    healed_logprob=_meaning(_NUMBER, "The part of `logprob` from tokens that lie wholly in the prompt"),
    greedy=_meaning({"type": "boolean"}, "Whether each of its tokens was the most likely one"),
    tokens=_list(_TOKEN, "Each with `id`, `token`, `bytes` and `logprob`"),
)
_CHOICES = _object(
    model=_TEXT,
    best=_meaning(_INTEGER, "The index of the most likely option"),
    healed=_meaning(_TEXT, "The end of the prompt that shares a token with the options, and is scored with them"),
    options=_list(_OPTION, "In the order given"),
    top_logprobs=_list(_TOKEN, "If asked for: the tokens that the model expects where scoring begins"),
    reasoning=_meaning(_TEXT, "With `think`: the first thought"),
    reasoning_cut=_meaning({"type": "boolean"}, "With `think`: whether the proxy had to close any thought"),
    thoughts=_list(_object(), "With `think`: each with `reasoning`, `cut`, `token_ids` and `probabilities`"),
    usage=_meaning(_object(prompt_tokens=_INTEGER, upstream_calls=_INTEGER), "What it cost the server"),
)
_MODEL = _object(
    id=_TEXT,
    backend=_meaning(_TEXT, "The kind of server"),
    context_length=_meaning(_INTEGER, f"In tokens; {UNSTATED_CONTEXT:,} if the server does not say"),
    vocabulary_size=_INTEGER,
    summary=_list(_TEXT, "The main repairs and refusals, in sentences"),
    clauses=_meaning(_object(), "For each clause: `status` (native, repaired or refused), `detail`, `cost`, `limit`"),
)

REPLIES: dict[str, tuple[str, Json]] = {
    paths.CHAT: ("OpenAI's reply, or with `stream` its events", _object()),
    paths.COMPLETIONS: ("OpenAI's reply, or with `stream` its events", _object()),
    paths.RESPONSES: ("OpenAI's reply, or with `stream` its events", _object()),
    paths.CHOICES: ("The options with their probabilities", _CHOICES),
    paths.DECISIONS: (
        "OpenAI's reply",
        _object(
            model=_TEXT,
            wording=_meaning(_INTEGER, "The version of the prompt in which the questions were asked"),
            answers=_list(_object(), "OpenAI's, each also with `label_mass`, `orders`, `flips` and `calibration`"),
        ),
    ),
    paths.SYSTEM_ONE: ("TypeSafe's reply, in which the further fields of decisions begin with `x_`", _object()),
    paths.TOKENIZE: ("The ids", _object(tokens=_list(_INTEGER), count=_INTEGER, max_model_len=_INTEGER)),
    paths.DETOKENIZE: ("The text", _object(prompt=_TEXT)),
    paths.GENERATE: ("SGLang's reply; a list of them for several prompts", {"type": ["object", "array"]}),
    paths.SCORE: ("For each item, a probability for each label", _object(scores=_list(_list(_NUMBER)))),
    paths.INFERENCE: ("vLLM's reply", _object()),
    paths.MODELS: ("OpenAI's list", _object()),
    paths.CAPABILITIES: ("The models that have been probed", _object(version=_INTEGER, models=_list(_MODEL))),
    paths.VOCABULARY: (
        "The tokens, with an ETag",
        _object(size=_INTEGER, tokens=_list(_object(), "Each with `id`, `token`, `bytes` and `special`")),
    ),
    paths.TOKENIZER_INFO: ("vLLM's reply", _object()),
    paths.HEALTH: ("It is; otherwise the status is 503", _object()),
    paths.READINESS: ("It can; otherwise the status is 503, with the reason", _object()),
    paths.OWN_METRICS: ("Prometheus's text format", _TEXT),
    paths.HOME: ("HTML", _TEXT),
    paths.OPENAPI: ("OpenAPI 3.1", _object()),
}
