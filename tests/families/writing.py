"""How each family spells a reply, with its end token. A turn has no thought where the prompt has ruled one out."""

import json

from tests.families.scripts import NAME


def _dumps(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


def channels(turn):
    said = f"<|channel|>analysis<|message|>{turn.thought}<|end|><|start|>assistant"
    if not turn.calls:
        return f"{said}<|channel|>final<|message|>{turn.text}<|return|>"
    if turn.text:
        said += f"<|channel|>commentary<|message|>{turn.text}<|end|><|start|>assistant"
    arguments = _dumps(turn.calls[0], separators=(",", ":"))
    return f"{said}<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>{arguments}<|call|>"


def opener(turn):
    def call(arguments):
        fields = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        return f"<tool_call>\n<function={NAME}>\n{fields}</function>\n</tool_call>"

    thought = f"{turn.thought}\n</think>\n\n" if turn.thought else ""
    return thought + "\n\n".join(filter(None, [turn.text, "\n".join(map(call, turn.calls))])) + "<|im_end|>"


def gemma(turn):
    def call(arguments):
        fields = ",".join(f"{key}:{_dumps(value)}" for key, value in arguments.items()).replace('"', '<|"|>')
        return f"<|tool_call>call:{NAME}{{{fields}}}<tool_call|>"

    thought = f"<|channel>thought\n{turn.thought}<channel|>" if turn.thought else ""
    return thought + turn.text + "".join(map(call, turn.calls)) + ("<|tool_response>" if turn.calls else "<turn|>")


def r1(turn):
    return f"{turn.thought}\n</think>\n\n{turn.text}<｜end▁of▁sentence｜>"


def deepseek(turn):
    calls = "".join(
        f"<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>{_dumps(call)}<｜tool▁call▁end｜>" for call in turn.calls
    )
    calls = calls and f"<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>"
    return (turn.thought and f"{turn.thought}</think>") + turn.text + calls + "<｜end▁of▁sentence｜>"


def llama(turn):
    """It makes one call, with no words before it, in either of two forms."""
    if not turn.calls:
        return f"{turn.text}<|eot_id|>"
    call = _dumps({"name": NAME, "parameters": turn.calls[0]})
    return f"<|python_tag|>{call}<|eom_id|>" if turn.text else f"{call}<|eot_id|>"


def glm(turn):
    def call(arguments):
        fields = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
        return f"<tool_call>{NAME}{fields}</tool_call>"

    end = "<|observation|>" if turn.calls else "<|user|>"
    return (turn.thought and f"{turn.thought}</think>") + turn.text + "".join(map(call, turn.calls)) + end


def mistral(turn):
    calls = "".join(f"[TOOL_CALLS]{NAME}[ARGS]{_dumps(call)}" for call in turn.calls)
    return f"[THINK]{turn.thought}[/THINK]{turn.text}{calls}</s>"


def kimi(turn):
    calls = "".join(
        f"<|tool_call_begin|>functions.{NAME}:{at}<|tool_call_argument_begin|>{_dumps(call)}<|tool_call_end|>"
        for at, call in enumerate(turn.calls)
    )
    return turn.text + (calls and f"<|tool_calls_section_begin|>{calls}<|tool_calls_section_end|>") + "<|im_end|>"
