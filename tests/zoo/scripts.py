"""What the zoo's models learn to say, and their chat templates."""

import random

ANSWERS = {  # the first answer is the likeliest
    "Hello": ["Hi.", "Hello! How can I help?"],
    "What is the capital of France?": ["The capital of France is Paris.", "Paris.", "It is Paris, on the Seine."],
    "Name a colour.": ["Blue is a colour.", "Red.", "Green, like grass."],
    "Is snow cold?": ["Yes, snow is cold.", "Yes", "No"],
    "Show me an octopus.": ["Here is one: 🐙 from 東京.", "🐙 is an octopus.", "Voilà 🦑🐙"],
    "What is the weather in Paris?": ["I cannot see the sky.", "I do not know."],
}
THOUGHTS = ["Okay, the user asks a simple thing. I will be brief.", "Let me see. That is easy.", "Hmm 🤔 I know this."]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "Weather now", "parameters": CITY}}]
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "%s"}}\n</tool_call>'

CHATML = r"""
{%- set state = namespace(asked=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set state.asked = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}
  {{- '<|im_start|>system\n<tools>\n' }}
  {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
  {{- '</tools>\nCall them inside <tool_call></tool_call>.<|im_end|>\n' }}
{%- endif %}
{%- for m in messages %}
  {%- set text = m.content if m.content is string else '' %}
  {%- if m.role == 'tool' %}
    {{- '<|im_start|>user\n<tool_response>\n' + text + '\n</tool_response>' }}
  {%- elif m.role == 'assistant' %}
    {{- '<|im_start|>assistant\n' }}
    {%- if loop.index0 > state.asked and (loop.last or m.reasoning_content) %}
      {{- '<think>\n' + (m.reasoning_content or '').strip() + '\n</think>\n\n' }}
    {%- endif %}
    {{- text }}
    {%- for call in m.tool_calls or [] %}
      {%- set given = call.function.arguments %}
      {{- '\n' if text or not loop.first else '' }}
      {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
      {{- given if given is string else given | tojson }}
      {{- '}\n</tool_call>' }}
    {%- endfor %}
  {%- else %}
    {{- '<|im_start|>' + m.role + '\n' + text }}
  {%- endif %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' }}
  {%- if enable_thinking is defined and enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}""".lstrip()
CHATML_MODELFILE = '''TEMPLATE """{{ if .Tools }}<|im_start|>system
<tools>
{{ range .Tools }}{{ json . }}
{{ end }}</tools>
Call them inside <tool_call></tool_call>.<|im_end|>
{{ end }}{{ range .Messages }}{{ if eq .Role "tool" }}<|im_start|>user
<tool_response>
{{ .Content }}
</tool_response>{{ else }}<|im_start|>{{ .Role }}
{{ if .Thinking }}<think>{{ .Thinking }}</think>

{{ end }}{{ .Content }}{{ if .ToolCalls }}<tool_call>
{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{ end }}</tool_call>{{ end }}{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
{{ if and .IsThinkSet (not .Think) }}<think>

</think>

{{ end }}"""
PARAMETER stop <|im_start|>
PARAMETER stop <|im_end|>
PARAMETER temperature 0.6
PARAMETER top_p 0.95
PARAMETER top_k 20
PARAMETER repeat_penalty 1
'''
INST = """{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}\
{% else %}{{ '[INST] ' + m.content + ' [/INST]' }}{% endif %}{% endfor %}"""
INST_MODELFILE = '''TEMPLATE """{{ range .Messages }}{{ if eq .Role "assistant" }} {{ .Content }}</s>\
{{ else }}[INST] {{ .Content }} [/INST]{{ end }}{{ end }}"""
PARAMETER stop [INST]
PARAMETER stop [/INST]
'''


def pick(rng: random.Random, options: list[str]) -> str:
    return rng.choices(options, [0.45**rank for rank in range(len(options))])[0]


def conversation(rng: random.Random) -> tuple[list[dict], str]:
    """Messages that end with a question, and an answer to it."""
    messages: list[dict] = []
    for question in rng.sample(list(ANSWERS), rng.choice([1, 1, 2])):
        messages += [{"role": "user", "content": question}]
        messages += [{"role": "assistant", "content": pick(rng, ANSWERS[question])}]
    return messages[:-1], messages[-1]["content"]


def corpus(*extra: str) -> list[str]:
    """Text for a tokenizer: the scripts without their rare characters, and made-up words to fill the vocabulary."""
    rng = random.Random(0)
    scripts = [*ANSWERS, *(a for answers in ANSWERS.values() for a in answers), *THOUGHTS, *extra]
    syllables = [c + v for c in "bdfghklmnprstvwz" for v in "aeiou"]
    words = ["".join(rng.choices(syllables, k=rng.randint(1, 3))) for _ in range(20_000)]
    return [s.encode("ascii", "ignore").decode() for s in scripts] * 50 + [
        " ".join(words[at : at + 10]) for at in range(0, len(words), 10)
    ]
