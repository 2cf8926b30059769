"""What a task file sends, and how its faults are named."""

import pytest

from tests.labelling.running import texts, written

ROW = {"text": "Hi", "Long name": "x", "meta": {"items": ["p", "q"], "n": 2}, "blank": "", "none": None}


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("{{ Text }} {{ long_name }} {{ row['Long name'] }}", "Hi x x"),
        ("{{ meta.items[1] }} {{ meta.n }} {{ meta['items'] }}", 'q 2 ["p", "q"]'),
        ("{% if blank or none %}?{% endif %}{{ blank | default('-') }}{{ absent | default('+') }}{{ text }}", "-+Hi"),
        ("{{ ('[1, 2]' | from_json)[1] }} {{ meta.items | map('upper') }}", '2 ["P", "Q"]'),
        ("{% for option in options %}{{ option }};{% endfor %} {{ text }}", "no;1.10; Hi"),
    ],
)
def test_a_prompt_is_filled(label, server, prompt, expected):
    assert label.task(f"prompt: |-\n  {prompt}\noptions: [no, 1.10]\nterminator: null", [ROW]).exit_code == 0
    (body,) = server.bodies
    assert body == {"prompt": expected, "normalize": "none", "options": ["no", "1.10"], "literal": body["literal"]}


def test_a_rows_text_is_never_a_template(label, server):
    label.task('prompt: "{{ text }}"\noptions_from: "[text]"', [{"text": "{{ 1 + 1 }}"}])
    assert (server.prompts, server.bodies[0]["options"]) == (["{{ 1 + 1 }}"], ["{{ 1 + 1 }}"])


def test_messages_and_their_settings(label, server):
    task = """
messages:
  - {role: system, content: Judge.}
  - {role: user, content: Fine}
  - {role: assistant, content: yes}
  - {role: user, content: "{{ text }}"}
chat_template_kwargs: {enable_thinking: false, effort: low}
labels: {good: [yes, Yes], bad: no}
terminator: .
"""
    assert label.task(task, [ROW]).exit_code == 0
    (body,) = server.bodies
    assert [message["content"] for message in body["messages"]] == ["Judge.", "Fine", "yes", "Hi"]
    assert body["chat_template_kwargs"] == {"enable_thinking": False, "effort": "low"}
    assert (body["options"], body["terminator"]) == (["yes", "Yes", "no"], ".")
    assert list(written()[0]["probabilities"]) == ["good", "bad"]


def test_a_fault_of_one_row_is_that_rows_error(label):
    good = {"text": "a", "choices": ["x", "y", "x"]}
    changes = [{"text": ""}, {"text": None}, {"choices": "xy"}, {"choices": ["x", ""]}, {"choices": []}]
    rows = [good, {"choices": ["x"]}, *(good | change for change in changes)]
    assert label.task('prompt: "{{ text }}"\noptions_from: choices', rows).exit_code == 1
    assert (texts(), list(written()[0]["probabilities"])) == (["a"] + [None] * 6, ["x", "y"])
    causes = ["no field 'text'", "'text' is empty", "'text' is empty", "not a list", "options is empty", "no options"]
    assert all(cause in record["error"] for cause, record in zip(causes, written()[1:], strict=True))


OPTIONS = "\noptions: [a, b]"
PROMPT = 'prompt: "{{ text }}"\n'


@pytest.mark.parametrize(
    ("task", "named"),
    [
        ('prompt: "{{ txet }}"' + OPTIONS, "No row has the field 'txet'"),
        ('prompt: "{{ Mail text }}"' + OPTIONS, "write {{ Mail_text }}"),
        ("prompt: \"{{ text }}{% if text == 'last' %}{{ txet }}{% endif %}\"" + OPTIONS, "'txet'"),
        ('prompt: "{{ meta.titel }}"' + OPTIONS, "no field 'titel'"),
        ('prompt: "{{ [txet] }} {{ text }}"' + OPTIONS, "'txet'"),
        ('prompt: "{{ text.upper }}"' + OPTIONS, "not text"),
        (PROMPT + "options_from: chioces", "'chioces'"),
        (PROMPT + "options_from: '[text, txet]'", "'txet'"),
        (PROMPT + "shorten: txet" + OPTIONS, "'txet'"),
        (PROMPT + "answer: txet" + OPTIONS, "'txet'"),
        (PROMPT + "answer: meta.n" + OPTIONS, "'2' is not among"),
        (PROMPT + "markers: [A]" + OPTIONS, "2 options"),
        (PROMPT + "rotate: true" + OPTIONS, "must list them"),
        (PROMPT + "labels: {good: [x], bad: [x]}", "stands for both"),
        (PROMPT + "options: '{{ choices }}'", "use `options_from`"),
        (PROMPT + "option: [a]", "`option` is not a key"),
        (PROMPT + PROMPT + OPTIONS, "line 2: `prompt` is given twice"),
        (PROMPT + "version: 2" + OPTIONS, "version 2"),
        (PROMPT + "chat_template_kwargs: {a: !!python/object/apply:os.getcwd []}" + OPTIONS, "line 2"),
        ("prompt: {{ text }}" + OPTIONS, "needs quotes"),
        ("prompt: Review: {{ text }}" + OPTIONS, "in quotes"),
        ('prompt: "{text}"' + OPTIONS, "uses no {{ field }}"),
        ('prompt: "{{ text"' + OPTIONS, "`prompt`, line 1"),
        ('prompt: "{{ text | random }}"' + OPTIONS, "random"),
        ('prompt: "{{ text.__class__ }}"' + OPTIONS, "is refused"),
        ('prompt: "{{ meta.clear() }}"' + OPTIONS, "is refused"),
        ("prompt: \"{% include 'rows.jsonl' %}{{ text }}\"" + OPTIONS, "fits no row"),
        (b"prompt: caf\xe9", "save the file as"),
        ("", "is not a task"),
    ],
)
def test_a_fault_of_the_task_is_named_before_any_request(label, server, task, named):
    result = label.task(task, [ROW] * 30 + [ROW | {"text": "last"}])
    assert (result.exit_code, named in result.stderr, server.prompts) == (2, True, []), result.output


@pytest.mark.parametrize("expression", ["title or text", "not text", "text is string", "a if b else c"])
def test_an_expression_is_not_taken_for_a_name_with_spaces(label, expression):
    prompt = f"{{{{ {expression} }}}} {{% if text %}}"
    error = label.task(f'prompt: "{prompt}"' + OPTIONS, [ROW]).stderr
    assert ("endif" in error, "For a field named" in error) == (True, False)
    assert "write {{ Mail_text }}" in label.task(f'prompt: "{prompt}{{{{ Mail text }}}}"' + OPTIONS, [ROW]).stderr


def test_single_braces_are_pointed_out(label):
    assert "a field is {{ text }}" in label.task('prompt: "{{ meta.n }} {text}"' + OPTIONS, [ROW]).stderr


def test_comments_and_known_answers_do_not_make_another_task(label, server):
    label.task(PROMPT + OPTIONS, [{"text": "a"}])
    assert label.task("# mine\nanswer: text" + OPTIONS + "\n" + PROMPT, [{"text": "a"}]).exit_code == 0
    assert (len(server.prompts), written()[0]["answer"]) == (1, "a")
    assert label.task(PROMPT + "separator: ' '" + OPTIONS, [{"text": "a"}]).exit_code == 2


def test_a_dry_run_scores_and_writes_nothing(label, server, tmp_path):
    rows = [{"text": f"\x1b[2J{number}"} for number in range(5)]
    result = label.task('messages: [{role: user, content: "{{ text }}"}]' + OPTIONS, rows, "--dry-run")
    assert (result.exit_code, server.prompts, (tmp_path / "out.jsonl").exists()) == (0, [], False)
    assert [f"\\x1b[2J{number}" in result.stdout for number in range(5)] == [True] * 3 + [False] * 2
    assert "The chat template is not known here" in result.stdout


END = "<|end|>"


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("Q: {{ text }}<|end|>", "Q: [a<|end|>]<|end|>"),
        ("{{ text ~ '<|end|>' }}", "[a<|end|>]<|end|>"),
        ("{% set end = '<|end|>' %}{{ end }}{{ text | upper }}", "<|end|>[A<|END|>]"),
        ("{% macro turn(x) %}{{ x }}<|end|>{% endmacro %}{{ turn(text) }}", "[a<|end|>]<|end|>"),
        ("{% filter trim %}{{ text }}<|end|> {% endfilter %}", "[a<|end|>]<|end|>"),
        ("{{ text | replace('<|end|>', '') }}<|end|>", "[a]<|end|>"),
        ("{{ options[0] }}{{ options[1] }}", "<|yes|>[a<|end|>]"),
    ],
)
def test_what_comes_from_the_row_is_literal_and_what_the_author_wrote_is_not(label, server, prompt, expected):
    def bracketed(text, spans):
        for start, end in reversed(spans):
            text = f"{text[:start]}[{text[start:end]}]{text[end:]}"
        return text.replace("][", "")

    label.task(f"prompt: |-\n  {prompt}\noptions: ['<|yes|>', '{{{{ text }}}}']\nseparator: ' '", [{"text": f"a{END}"}])
    (body,) = server.bodies
    assert bracketed(body["prompt"], body["literal"]["prompt"]) == expected
    assert (body["literal"].get("options[0]"), body["literal"]["options[1]"]) == (None, [[1, 9]])
