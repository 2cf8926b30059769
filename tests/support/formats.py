"""Small chat templates, one for each way of writing thoughts and calls, and a tokenizer of bytes and marks for them."""

import tokenizers
import transformers

END = "<|end|>"
_MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_SPECIAL_MARKS = ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"]
_FRAME = """
{%- if tools %}Tools: {{ tools | tojson }}<|end|>{% endif %}
{%- for m in messages %}{{ m.role }}: THOUGHT{{ m.content }}
  {%- for call in m.tool_calls or [] %}{% set name, given = call.function.name, call.function.arguments %}CALL
  {%- endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}assistant: OPENING{% endif %}"""


def template(call="", thought="", opening=""):
    thought = "{% if m.reasoning_content %}" + thought % "{{ m.reasoning_content }}" + "{% endif %}" if thought else ""
    return _FRAME.replace("CALL", call).replace("THOUGHT", thought).replace("OPENING", opening)


def _each(argument, joint=""):
    value = "{{ v if v is string else v | tojson }}"
    rest = "{{ '' if loop.last else '" + joint + "' }}{% endfor %}"
    return "{% for k, v in given.items() %}" + argument.replace("VALUE", value) + rest


_THINK = "<think>\n%s\n</think>\n\n"
_TAGGED = '<tool_call>\n{"name": "{{ name }}", "arguments": {{ given | tojson }}}\n</tool_call>{{ "\\n" }}'
_PARAMETERS = _each("<parameter={{ k }}>\nVALUE\n</parameter>\n")
_KEYS = _each("<arg_key>{{ k }}</arg_key><arg_value>VALUE</arg_value>")
_QUOTED = _each("""{{ k }}:{{ '<|"|>' + v + '<|"|>' if v is string else v | tojson }}""", ",")
_KEYWORDS = _each("{{ k }}={{ v | tojson }}", ", ")
_SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"

TEMPLATES = {
    "tagged": template(_TAGGED, _THINK, _SWITCH),
    "tagged, opens its thought": template(_TAGGED, opening="<think>{{ '\\n' }}"),
    "tagged, takes strings": template(_TAGGED.replace("{{ given | tojson }}", "{{ '' + given }}")),
    "bare": template('{"name": "{{ name }}", "parameters": {{ given | tojson }}}'),
    "marked": template("[TOOL_CALLS]{{ name }}[ARGS]{{ given | tojson }}", "[THINK]%s[/THINK]"),
    "listed": template('[TOOL_CALLS][{"name": "{{ name }}", "arguments": {{ given | tojson }}}]'),
    "parameters": template("<tool_call>\n<function={{ name }}>\n" + _PARAMETERS + "</function>\n</tool_call>", _THINK),
    "keys": template("<tool_call>{{ name }}" + _KEYS + "</tool_call>"),
    "quoted": template("<|tool_call>call:{{ name }}{{ '{' }}" + _QUOTED + "}<tool_call|>"),
    "keywords": template("<|tool_call_start|>[{{ name }}(" + _KEYWORDS + ")]<|tool_call_end|>"),
    "no tools": template().replace("{{ tools | tojson }}", ""),
    "unknown calls": template("<use {{ name }}>{{ given | tojson }}</use>"),
    "unknown thoughts": template(_TAGGED, "<muse>%s</muse>"),
    "unknown thoughts, never opened": template(_TAGGED, "%s\n\n"),
}
DECLARED = {
    "start_anchor": "assistant: ",
    "fields": {
        "thinking": {"open": "<muse>", "close": "</muse>"},
        "tool_calls": {
            "open_pattern": r"<use (?P<name>\w+)>",
            "close": "</use>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": END},
    },
}


def tokenizer_with(chat_template, **config):
    bpe = tokenizers.ByteLevelBPETokenizer()
    words = ['{"name": "weather", "arguments": {"city": "Paris"}}\n\n']
    bpe.train_from_iterator(words * 2, vocab_size=290, special_tokens=[END, *_SPECIAL_MARKS], show_progress=False)
    bpe.add_tokens(_MARKS)
    own = tokenizers.Tokenizer.from_str(bpe.to_str())
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, eos_token=END, chat_template=chat_template, **config
    )
