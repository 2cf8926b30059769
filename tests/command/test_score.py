import json
import math
import subprocess
import sys

import pytest

from tests.command.running import NOWHERE, document, failure, run
from tests.support.serving import in_thread
from tests.support.simulated_sglang import SimulatedSglang

TEXT = "The capital of France is Paris.\nA café 🐪"


def values(score):
    return [token["logprob"] for token in score["tokens"][1:]]


def truth(oracle, ids):
    return [float(row[token]) for row, token in zip(oracle.logprobs(ids), ids[1:], strict=False)]


@pytest.mark.parametrize("way", ["bare", "proxied", "engine"])
def test_values_and_sums_are_the_models(tiny, bare, proxied, way):
    where = {"bare": ("--url", bare), "proxied": ("--url", proxied + "/v1"), "engine": ("--engine", tiny.name)}[way]
    score, ids = document("score", TEXT, *where), tiny.encode(TEXT)
    total, size = sum(truth(tiny, ids)), len(TEXT.encode()) - len(tiny.pieces[ids[0]])
    assert (score["version"], [token["id"] for token in score["tokens"]]) == (1, ids)
    assert values(score) == pytest.approx(truth(tiny, ids), abs=1e-3)
    assert [score[name] for name in ("logprob", "perplexity", "bits_per_byte")] == pytest.approx(
        [total, math.exp(-total / (len(ids) - 1)), -total / math.log(2) / size], rel=1e-4
    )
    listed = [[other["id"] for other in token["top_logprobs"]] for token in score["tokens"][1:]]
    assert listed == tiny.logprobs(ids)[:-1].topk(5).indices.tolist()


def test_messages_are_scored_as_the_template_writes_them(tiny, proxied, tmp_path):
    messages = [{"role": "user", "content": "Answer"}, {"role": "assistant", "content": "Paris"}]
    (tmp_path / "chat.json").write_text(json.dumps(messages, indent=2))
    ids = tiny.encode_chat({"messages": messages, "add_generation_prompt": False})
    score = document("score", "--messages", tmp_path / "chat.json", "--url", proxied)
    assert values(score) == pytest.approx(truth(tiny, ids), abs=1e-3)


def test_a_text_past_the_context_is_scored_in_windows(tiny, proxied):
    ids = tiny.encode(text := "".join(f"{number} " for number in range(450)))
    score = document("score", text, "--url", proxied)
    assert score["windows"] == {"count": 3, "size": 1023, "stride": 511}
    second, last = truth(tiny, ids[511:1534])[-511:], truth(tiny, ids[-1023:])[1534 - len(ids) :]
    assert values(score) == pytest.approx(truth(tiny, ids[:1023]) + second + last, abs=1e-3)
    assert "3 windows of 1,023, with a stride of 511" in run("score", text, "--url", proxied).stdout


def test_each_window_keeps_the_start_token_which_has_no_bytes(tiny_sentencepiece):
    from tests.support.oracle import Oracle

    oracle, text = Oracle(tiny_sentencepiece), "One two three four five six seven"
    ids = oracle.encode(text)
    score = document("score", text, "--engine", tiny_sentencepiece, "--window", 4, "--stride", 1)
    later = [truth(oracle, [ids[0], *ids[at - 2 : at + 1]])[-1] for at in range(4, len(ids))]
    assert values(score) == pytest.approx(truth(oracle, ids[:4]) + later, abs=1e-3)
    assert score["scored_bytes"] == len(text)


@pytest.mark.parametrize("saved", [TEXT.encode(), ("\ufeff" + TEXT + "\n").replace("\n", "\r\n").encode("utf-16-le")])
def test_a_file_as_people_save_it(tiny, proxied, tmp_path, saved):
    (tmp_path / "text").write_bytes(saved)
    score = document("score", "--file", tmp_path / "text", "--url", proxied)
    assert [token["id"] for token in score["tokens"]] == tiny.encode(TEXT)


def test_a_pipe(tiny, proxied):
    command = [sys.executable, "-m", "logparity", "score", "--file", "-", "--json", "-", "--url", proxied]
    score = json.loads(subprocess.run(command, input=TEXT.encode(), capture_output=True, check=True).stdout)
    assert [token["id"] for token in score["tokens"]] == tiny.encode(TEXT)


def test_text_stays_text(proxied, tmp_path):
    text = "[bold]<script>\x1b[2J\u202e 🐪"
    shown = run("score", text, "--url", proxied, "--html", tmp_path / "page.html").stdout
    page = (tmp_path / "page.html").read_text()
    assert "[bold]<script>\\x1b[2J\\u202e 🐪" in shown
    assert ">&lt;<" in page
    assert not any(raw in shown + page for raw in ("\x1b", "\u202e", "><<"))


def test_a_terminal_gets_colours(proxied):
    shown = run("score", TEXT, "--url", proxied, env={"FORCE_COLOR": "1", "TERM": "xterm-256color"}).stdout
    assert "48;" in shown.partition("\n")[0]


@pytest.mark.parametrize(
    ("flag", "content", "named"),
    [
        ("--file", b"", "given is empty"),
        ("--file", "да нет".encode("utf-16-le"), "given, line 1: it is not UTF-8"),
        ("--file", b"a\ncaf\xe9", "given, line 2: it is not UTF-8"),
        pytest.param("--file", b"a" * 4_000_001, "more than 4,000,000 characters", id="long"),
        ("--messages", b'[\n{"role": }]', "given, line 2: it is not JSON"),
        ("--messages", b'[{"content": "Hi"}]', "messages[0].role"),
    ],
)
def test_bad_input_is_named_before_any_call(tmp_path, flag, content, named):
    (tmp_path / "given").write_bytes(content)
    assert named in failure("score", flag, tmp_path / "given", "--url", NOWHERE)


def test_what_cannot_be_done_is_named(tiny, proxied, tmp_path):
    (source := tmp_path / "text").write_text(TEXT)
    assert "named twice" in failure("score", "--file", source, "--json", source)
    assert "did not answer" in failure("score", TEXT, "--url", NOWHERE)
    assert "single token" in failure("score", "a", "--url", proxied)
    assert "at most 7" in failure("score", TEXT, "--url", proxied, "--window", 8, "--stride", 8)
    with in_thread(SimulatedSglang(tiny, key="secret")) as url:
        assert "--api-key" in failure("score", TEXT, "--url", url)
        assert document("score", TEXT, "--url", url, "--api-key", "secret")["backend"] == "sglang"
