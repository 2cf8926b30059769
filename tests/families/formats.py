"""Each family's format, for the reference reading."""

import re

from tests.zoo.reading import Reading, Tagged, parsed

_THINK = ("<think>", "</think>")
_NAME = r"(?P<name>[\w.-]+)"


def _pairs(pattern):
    """Reads arguments that are written one by one, where only the schema tells a number from a string."""

    def read(text):
        if re.sub(pattern, "", text, flags=re.DOTALL).strip():
            return None
        pairs = re.findall(pattern, text, re.DOTALL)
        return {key: int(value) if key == "days" and value.isdecimal() else value for key, value in pairs}

    return read


def _gemma_arguments(text):
    return parsed(re.sub(r"(?<=[{,])(\w+):", r'"\1":', text).replace('<|"|>', '"'))


class Channels:
    """Messages, each with a header that names its channel and perhaps a function."""

    delimiters = r"<\|(?:start|end|channel|message|constrain)\|>"
    calls_begin = " to="
    _TO = r"(?: to=functions\.([\w.-]+))?"
    _HEADER = re.compile(
        rf"(?:<\|start\|>assistant)?{_TO}<\|channel\|>(analysis|commentary|final){_TO}"
        r"(?: ?(?:<\|constrain\|>)? ?json)?<\|message\|>"
    )
    _CUT_HEADER = re.compile(
        r"(<\|start\|>(assistant)?)?"
        r"(<\|channel\|>(analysis|final|comment(ary( to[\w=.]*)?)?)? ?(<\|constrain\|>)?(json)?)?"
    )

    def read(self, text, asked):
        reading = Reading()
        is_continued = not asked.prompt.endswith("<|start|>assistant")
        *closed, last = text.split("<|end|>")
        for at, message in enumerate([*closed, last]):
            reading.add("delimiter", "<|end|>" if at else "")
            if at == 0 and is_continued:
                self._body(reading, "final", message, asked)
            elif header := self._HEADER.match(message):
                self._message(reading, header, message[header.end() :], asked)
                reading.is_regular &= at == len(closed) or not (header[1] or header[3] or header[2] == "final")
            else:
                reading.add("delimiter", message)
                reading.is_regular &= at == len(closed) and bool(self._CUT_HEADER.fullmatch(message))
        return reading

    def _message(self, reading, header, body, asked):
        if name := header[1] or header[3]:
            arguments = parsed(body)
            calls = [(name, arguments)] if isinstance(arguments, dict) else None
            is_whole = calls and (asked.closes_call or not asked.is_cut)
            reading.add("call" if is_whole else "delimiter", header[0])
            reading.add_calls(body, calls, asked)
            reading.is_regular &= asked.may_call
        else:
            reading.add("delimiter", header[0])
            self._body(reading, header[2], body, asked)

    def _body(self, reading, channel, body, asked):
        if header := self._HEADER.search(body):  # in a message that was not closed
            reading.is_regular = False
            self._body(reading, channel, body[: header.start()], asked)
            self._message(reading, header, body[header.end() :], asked)
            return
        if channel == "analysis":
            reading.add("reasoning", body)
        else:
            reading.add_answer(body, asked)
        reading.is_regular &= not re.search(self.delimiters, body)


FORMATS = {
    "channels": Channels(),
    "opener": Tagged(
        *_THINK,
        "<tool_call>",
        rf"<tool_call>\s*<function={_NAME}>(?P<arguments>.*?)</function>\s*</tool_call>",
        closing="\n</parameter>\n</function>\n</tool_call>",
        arguments=_pairs(r"<parameter=(\w+)>\n?(.*?)\n?</parameter>"),
    ),
    "gemma": Tagged(
        r"<\|channel>(?:thought\n|(?:thought)?\Z)",
        r"<channel\|>",
        r"<\|tool_call>",
        rf"<\|tool_call>call:{_NAME}(?P<arguments>\{{.*?\}})<tool_call\|>",
        closing='<|"|>}<tool_call|>',
        arguments=_gemma_arguments,
    ),
    "r1": Tagged(*_THINK),
    "deepseek": Tagged(
        *_THINK,
        "<｜tool▁calls▁begin｜>",
        rf"<｜tool▁call▁begin｜>{_NAME}<｜tool▁sep｜>(?P<arguments>.*?)<｜tool▁call▁end｜>",
        around_calls="<｜tool▁calls▁begin｜>|<｜tool▁calls▁end｜>",
        closing="<｜tool▁call▁end｜>",
    ),
    "llama": Tagged(
        calls_begin=r'<\|python_tag\|>|\A\{\s*(?:"name"|"?(?:name)?\Z)',
        call=rf'(?:<\|python_tag\|>)?\{{\s*"name":\s*"{_NAME}",\s*"parameters":(?P<arguments>.*)\}}\s*\Z',
    ),
    "glm": Tagged(
        *_THINK,
        "<tool_call>",
        rf"<tool_call>{_NAME}(?P<arguments>.*?)</tool_call>",
        closing="</arg_value></tool_call>",
        arguments=_pairs(r"<arg_key>(\w+)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
    ),
    "mistral": Tagged(
        r"\[THINK\]",
        r"\[/THINK\]",
        r"\[TOOL_CALLS\]",
        rf"\[TOOL_CALLS\]{_NAME}\[ARGS\](?P<arguments>\{{.*?\}})(?=\[TOOL_CALLS\]|\Z)",
    ),
    "kimi": Tagged(
        calls_begin=r"<\|tool_calls_section_begin\|>",
        call=rf"<\|tool_call_begin\|>functions\.{_NAME}:\d+<\|tool_call_argument_begin\|>(?P<arguments>.*?)"
        r"<\|tool_call_end\|>",
        around_calls=r"<\|tool_calls_section_(?:begin|end)\|>",
        closing="<|tool_call_end|>",
    ),
}
