"""The checks of validation.rs, in its order and with its messages."""

from .errors import NotSimulated, require
from .settings import MAX_BEST_OF, MAX_STOP_SEQUENCES


def validate(settings, inputs, length, p):
    """Return the prompt's length as the router counts it, this round's new tokens, and all rounds' new tokens."""

    def check(name, holds, message):
        require(p[name] is None or holds(p[name]), f"`{name}` {message}")

    several = (p["best_of"] or 1) > 1
    sampling = p["do_sample"] or any(p[name] is not None for name in ("temperature", "top_k", "top_p", "typical_p"))
    check("best_of", lambda n: n <= MAX_BEST_OF, f"must be > 0 and <= {MAX_BEST_OF}. Given: {p['best_of']}")
    require(sampling or not several, "you must use sampling when `best_of` is > 1")
    check("temperature", lambda x: x > 0, "must be strictly positive")
    check("repetition_penalty", lambda x: x > 0, "must be strictly positive")
    check("frequency_penalty", lambda x: -2 <= x <= 2, "must be >= -2.0 and <= 2.0")
    check("top_p", lambda x: 0 < x < 1, "must be > 0.0 and < 1.0")
    check("typical_p", lambda x: 0 < x < 1, "must be > 0.0 and < 1.0")
    check("top_k", lambda n: n > 0, "must be strictly positive")
    check("max_new_tokens", lambda n: n > 0, "must be strictly positive")
    most = MAX_STOP_SEQUENCES
    check("stop", lambda stop: len(stop) <= most, f"supports up to {most} stop sequences. Given: {len(p['stop'])}")
    check("seed", lambda _: not several, "must not be set when `best_of` > 1")
    top = settings.max_top_n_tokens
    check("top_n_tokens", lambda n: n <= top, f"must be >= 0 and <= {top}. Given: {p['top_n_tokens']}")
    require(inputs, "`inputs` cannot be empty")
    limit, total = settings.max_input_tokens, settings.max_total_tokens
    given = f"Given: {p['truncate']}"
    check("truncate", lambda n: 0 < n <= limit, f"must be strictly positive and less than {limit}. {given}")

    length = min(length, p["truncate"] or length)
    wanted = p["max_new_tokens"] or max(total - length, 0)
    now = wanted if settings.old else min(wanted, settings.round_tokens)
    given = f"Given: {length} `inputs` tokens and {now} `max_new_tokens`"
    require(length + now <= total, f"`inputs` tokens + `max_new_tokens` must be <= {total}. {given}")
    require(length <= limit, f"`inputs` must have less than {limit} tokens. Given: {length}")
    if several or p["watermark"]:
        raise NotSimulated("best_of and watermark")
    return length, now, wanted
