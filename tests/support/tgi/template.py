"""The chat prompt as the router renders it (infer/chat_template.rs), which is not always as transformers does."""

import functools
import time

import jinja2.sandbox

from .errors import Refused


def _raise(message):
    raise jinja2.TemplateError(f"syntax error: {message}")


@functools.cache
def _compile(source):
    # transformers sets trim_blocks and lstrip_blocks. TGI sets neither, so the whitespace around tags stays.
    environment = jinja2.sandbox.SandboxedEnvironment()
    return environment.from_string(source.replace("{% generation %}", "").replace("{% endgeneration %}", ""))


def render(tokenizer, messages, old):
    source = tokenizer.chat_template
    source = source.get("default") if isinstance(source, dict) else source
    if not source:
        raise Refused("Template error: template not found", "template_error")
    variables = {"bos_token": tokenizer.bos_token, "eos_token": tokenizer.eos_token, "raise_exception": _raise}
    if not old:
        variables["strftime_now"] = time.strftime
    try:
        text = _compile(source).render(messages=messages, add_generation_prompt=True, tools=None, **variables)
    except jinja2.TemplateError as error:
        raise Refused(f"Template error: {error}", "template_error") from None
    if not old and messages and messages[-1]["role"] == "assistant":  # 3.3.7 continues this message
        content = messages[-1]["content"]
        if (index := text.rfind(content)) >= 0:
            return text[: index + len(content)].rstrip()
    return text
