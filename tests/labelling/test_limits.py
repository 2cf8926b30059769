"""No task file and no row takes all memory, or runs for ever."""

import json
import tracemalloc

import pytest

from logparity._files.dialects import Header, TextFormat
from logparity._files.tables import TextRows
from tests.labelling.running import texts, written

BIG = 4155550123
DOUBLING = "{% set x = namespace(s=S) %}{% for i in range(99) %}{% set x.s = D %}{% endfor %}{{ x.s }}"


@pytest.mark.parametrize(
    "costly",
    [
        "{{ '*' * n }}",
        "{{ [text] * n }}",
        "{{ 9 ** n }}",
        "{{ text | center(n) }}",
        "{{ text.ljust(n) }}",
        "{{ text.zfill(n) }}",
        "{{ text | indent(width=n, first=true) }}",
        "{{ '\\t'.expandtabs(n) }}",
        "{{ text | slice(n) | list }}",
        "{{ text | batch(n, 'x') | list }}",
        "{{ 1 | round(-n) }}",
        "{{ [1] | tojson(n) }}",
        "{{ n.to_bytes(n, 'big') | length }}",
        "{{ '%*s' % (n, text) }}",
        "{{ ('%' ~ n ~ 's') | format(text) }}",
        "{{ '{:>{}}'.format(text, n) }}",
        "{{ ('{:>' ~ n ~ '}').format(text) }}",
        "{{ ('a' * 99999) | replace('a', 'b' * (n // 9999)) }}",
        "{{ ('a' * 99999).replace('', 'b' * (n // 9999)) }}",
        "{{ range(99999) | join('b' * (n // 9999)) }}",
        "{{ ('b' * (n // 9999)).join(range(99999) | map('string')) }}",
        "{{ ('a' * 99999).translate({97: 'b' * (n // 9999)}) }}",
        "{{ range(99999) | map('center', n // 999) | list }}",
        "{% for i in range(n % 99999) %}{% for j in range(n % 99999) %}{% endfor %}{% endfor %}",
        "{% for i in range(n % 99999) %}{% for j in range(n % 99999) if false %}{% endfor %}{% endfor %}",
        "{% macro f(k) %}{% if k %}{{ f(k - 1) }}{{ f(k - 1) }}{% endif %}{% endmacro %}{{ f(n % 100) }}",
        *(
            "{% if n > 9 %}" + DOUBLING.replace("S", start).replace("D", step) + "{% endif %}"
            for start, step in [("text", "x.s ~ x.s"), ("text", "x.s + x.s"), ("[1]", "[x.s, x.s]"), ("9", "x.s * x.s")]
        ),
    ],
)
def test_one_rows_number_fails_that_row_alone(label, costly):
    task = f"prompt: {json.dumps('{{ text }}{% set unused %}' + costly + '{% endset %}')}\noptions: [a, b]"
    result = label.task(task, [{"text": "a", "n": 3}, {"text": "b", "n": BIG}])
    assert (result.exit_code, texts()) == (1, ["a", None]), result.output
    assert "which is the limit" in written()[1]["error"]


def test_a_task_that_is_too_costly_for_any_row_stops_at_the_first(label, server):
    result = label.task("prompt: \"{{ text }}{{ 'a' * 99999999 }}\"\noptions: [a, b]", [{"text": "a"}] * 1000)
    assert (result.exit_code, "fits none of the first rows" in result.stderr, server.prompts) == (2, True, [])


@pytest.mark.parametrize(
    "part",
    [
        "".join(f"x{n}: &x{n} [{', '.join([f'*x{n - 1}' if n else 'a'] * 10)}]\n" for n in range(10)),
        "chat_template_kwargs: &own {a: *own}\n",
    ],
    ids=["aliases of aliases", "an alias of itself"],
)
def test_aliases_cannot_grow_a_task_past_its_limit(label, part):
    result = label.task(part + "prompt: '{{ text }}'\noptions: [a, b]", [{"text": "a"}])
    assert (result.exit_code, "aliases written out" in result.stderr) == (2, True)


def test_ordinary_aliases_and_long_rows_pass(label, server):
    task = """
prompt: '{{ text[:5] }}{{ text.split() | length }} {{ "%5.1f" % 2 }}'
labels: {x: &a a, y: [b]}
markers: [*a, c]
"""
    assert label.task(task, [{"text": "word " * 500_000}]).exit_code == 0
    assert server.prompts == ["word 500000   2.0"]


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_array_is_never_held_whole(tmp_path, indent):
    rows = [{"text": f"row {number} " * 20, "n": number * 1.5e10} for number in range(20_000)]
    (tmp_path / "rows.json").write_text(json.dumps(rows, indent=indent))
    tracemalloc.start()
    try:
        found = TextRows(tmp_path / "rows.json", "rows.json", Header(["text"]), TextFormat())
        assert all(row.fields == given for row, given in zip(found, rows, strict=True))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "rows.json").stat().st_size / 2


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json"])
def test_a_row_of_countless_values_is_refused_unparsed(label, name):
    row = '{"text": "a", "more": [%s[]]}' % ("[]," * 5_000_000)
    assert "the limit" in label(row if name == "rows.jsonl" else f"[{row}]", name=name).stderr
