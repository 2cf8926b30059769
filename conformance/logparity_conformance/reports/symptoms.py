"""What each case's failure means, in one sentence. Cases that one fault tends to fail together share a table."""

_RELATED = (
    {
        "V1.temperature": "The logprobs change with `temperature`.",
        "V1.temperature-completions": "The logprobs of completions change with `temperature`.",
        "R2.temperature": "The logprobs of a response change with `temperature`.",
        "V1.top-p": "The logprobs change with `top_p`.",
        "V1.bias": "The logprobs change with `logit_bias`.",
        "V1.penalties": "The logprobs change with the presence and frequency penalties.",
        "V3.unlikely": "A token that a bias forces does not have the model's own logprob.",
        "V4.range": "A logprob is positive, is not finite, or is a placeholder such as -9999.",
    },
    {
        "V2.positions": "Different tokens are given the same list of alternatives.",
        "V2.positions-stream": "In a stream, different tokens are given the same list of alternatives.",
    },
    {
        "V2.displaced": "The sampled token takes the place of a more likely one in `top_logprobs`.",
        "V2.order": "`top_logprobs` does not run from the most likely token to the least.",
    },
    {
        "V2.count": "`top_logprobs` does not have as many different tokens as were asked for.",
        "C1.twenty": "`top_logprobs: 20` does not give twenty alternatives.",
    },
    {
        "V5.chat": "A chat stream has other logprobs than the same reply unstreamed.",
        "V5.completions": "A completions stream has other logprobs than the same reply unstreamed.",
        "V5.held-back": "A stream loses or changes the logprobs of tokens that it holds back for a stop string.",
        "V5.fragments": "A stream loses or changes the logprobs of a character that takes several tokens.",
        "V5.stop": "A stream that a stop string ends has other logprobs than the same reply unstreamed.",
        "V5.end": "A stream that the model ends has other logprobs than the same reply unstreamed.",
        "V5.reasoning": "Streamed reasoning has other logprobs than the same reply unstreamed.",
        "V5.call": "A streamed tool call has other logprobs than the same reply unstreamed.",
    },
    {
        "T1.one-per-token": "A character that takes several tokens does not have a logprob for each.",
        "T1.fragments": "A token that is part of a character does not have its own `bytes`.",
        "T2.chat": "A token that is part of a character is not spelled with escapes.",
        "T2.completions": "In completions, tokens that are parts of characters cannot be told apart.",
        "C2.cut": "When `max_tokens` ends a reply inside a character, the logprobs do not match the tokens counted.",
    },
    {
        "C3.count": "A reply with reasoning or a tool call does not have one logprob for each generated token.",
        "C3.spelling": "The tokens in the logprobs do not spell the reasoning, the content or the call.",
    },
    {
        "C4.choices": "With `n: 2`, the reply does not have two choices with logprobs of their own.",
        "C4.stream": "With `n: 2`, a stream does not open two choices in order, with logprobs of their own.",
    },
    {
        "C6.continue": "`continue_final_message` makes no difference to the prompt.",
        "C6.role": "A final assistant message is read as if the user had written it.",
    },
    {
        "L1.shape": "The logprobs of a completion are not OpenAI's four arrays of one length.",
        "L1.picked": "A completion's `top_logprobs` are not the most likely tokens and the sampled one.",
        "L5.generated": "`text_offset` is not the token's place in the prompt and completion together.",
    },
    {
        "L3.echo": "`echo: true` does not give the prompt with a logprob for each of its tokens.",
        "L3.first-null": "With `echo`, the first token is not the only one with null values.",
        "L3.max-tokens-zero": "`echo` with `max_tokens: 0` does not give the prompt alone.",
    },
    {
        "L4.batch": "A prompt in a list does not get the logprobs that it gets alone.",
        "L4.echo-batch": "With `echo`, a prompt in a list does not get the logprobs that it gets alone.",
    },
    {
        "R2.entries": "A response does not have the logprobs of the same chat request.",
        "R2.bytes": "A response's logprobs lack `bytes` that spell its text.",
        "R3.deltas": "A response's deltas do not have the logprobs of the whole response.",
    },
    {
        "B1.force": "A `logit_bias` of 100 does not force its token.",
        "B1.ban": "A `logit_bias` of -100 does not ban its token.",
        "B2.text-key": "A `logit_bias` key that is text does not bias that token.",
    },
    {
        "B3.tokenize": "`/tokenize` and `/detokenize` do not undo each other in vLLM's shapes.",
        "C6.tokenize": "`/tokenize` does not give the prompt that the same chat request is given.",
    },
)
_ALONE = {
    "V1.reference": "The logprobs are not those of the reference's model and chat template.",
    "V1.mass": "The probabilities listed for one position add up to more than 1.",
    "V1.context": "A token's logprob depends on whether the tokens before it were generated or given.",
    "V1.echo": "`echo` gives tokens other logprobs than they were generated with.",
    "V3.same-float": "The sampled token has one logprob in its entry and another in `top_logprobs`.",
    "V6.repeat": "The same request, sent twice, gives logprobs further apart than arithmetic explains.",
    "V6.neighbours": "Other requests in flight change a request's logprobs.",
    "V6.asking": "Asking for logprobs changes the reply's text.",
    "V7.temperature": "`logprobs_mode` is accepted, but does not give tempered logprobs.",
    "V8.in-step": "A chunk of a stream has logprobs for other tokens than those of its text.",
    "T1.bytes": "A token's `bytes` are not its text.",
    "T1.special": "The end token is not listed with its text and null `bytes`.",
    "T3.ids": "`return_token_ids` is accepted, but does not give the prompt's ids and one for each logprob.",
    "T4.start-token": "A prompt's start token is added twice, or `echo` leaves it out.",
    "C1.shape": "Chat logprobs lack one of `token`, `logprob`, `bytes` and `top_logprobs`.",
    "C1.zero": "`top_logprobs` is not an empty list when no alternatives are asked for.",
    "C2.join": "The tokens in the logprobs do not spell the content.",
    "C2.end-token": "Chat logprobs list the end token, which is not in the content.",
    "C2.stop": "When a stop string ends a chat reply, its logprobs are not those of the content alone.",
    "C3.same-message": "Asking for logprobs changes the reasoning, the content or the calls.",
    "C5.prompt-logprobs": "`prompt_logprobs` is accepted, but does not score the prompt in vLLM's shape.",
    "C6.like-prompt": "A prompt's logprobs change once a similar prompt has been read.",
    "L1.zero": "`logprobs: 0` in a completion gives no logprobs.",
    "L2.stop": "When a stop string ends a completion, its logprobs do not match the tokens counted.",
    "L2.end-token": "A completion does not list its end token.",
    "L4.ids": "A prompt of token ids is not used as given.",
    "L4.no-template": "A completion's prompt is put into a chat template.",
    "L5.echo": "With `echo`, `text_offset` does not count the prompt's characters.",
    "R1.instructions": "A response's `instructions` do not make the prompt that a system message does.",
    "R3.order": "A response's events are out of order, or are not numbered from 0.",
    "R4.unknown": "An unknown `previous_response_id` is ignored.",
    "S3.sum": "An option's logprob is not the sum of its tokens' logprobs.",
    "S5.softmax": "The options' probabilities are not the softmax of their logprobs.",
    "F1.top-logprobs-alone": "`top_logprobs` without `logprobs` is accepted and ignored.",
    "F4.shape": "A bad request does not get a 4xx status with OpenAI's error object.",
    "F4.stream": "A bad streamed request gets HTTP 200, with its error inside the stream.",
    "F5.top-p": "A tiny `top_p` does not leave only the most likely token.",
    "F5.zero-penalties": "Penalties of 0 change which token is picked.",
    "F5.min-tokens": "A reply ends before `min_tokens`.",
    "F5.stop-ids": "`stop_token_ids` is accepted, but does not end the reply.",
}

SYMPTOMS = {case: sentence for table in (*_RELATED, _ALONE) for case, sentence in table.items()}
# The most telling case of each comes first.
FAMILIES = [*map(list, _RELATED), *([case] for case in _ALONE)]
