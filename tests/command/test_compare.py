import json
import math
import shutil
from contextlib import contextmanager

import pytest
import torch

from tests.command.running import NOWHERE, document, failure, run, write_rows
from tests.support.oracle import Oracle
from tests.support.serving import in_thread, proxy_in_thread
from tests.support.simulated_sglang import SimulatedSglang

TEXTS = ["The capital of France is Paris.", "Answer: the cat food", "Un café, 🦙", "one of the largest [b]<i>\x1b[2J"]
QUESTION = [{"role": "user", "content": "The capital?"}]


@contextmanager
def served(oracle):
    with in_thread(SimulatedSglang(oracle)) as upstream, proxy_in_thread(upstream) as client:
        yield str(client.base_url)


@pytest.fixture(scope="module")
def changed(tiny):
    """The tiny model with slightly other weights."""
    oracle, chance = Oracle(tiny.name), torch.Generator().manual_seed(0)
    for weights in oracle.model.parameters():
        weights.data += 0.01 * torch.randn(weights.shape, generator=chance)
    with served(oracle) as oracle.url:
        yield oracle


@pytest.fixture
def prompts(tmp_path):
    return write_rows(tmp_path / "prompts.jsonl", [{"prompt": text} for text in TEXTS])


def rows_of(oracle, sequences, first=1):
    return torch.cat([oracle.logprobs(ids)[first - 1 : -1] for ids in sequences]).double()


def full_kl(a, b):
    return float((a.exp() * (a - b)).sum(-1).mean())


def test_figures_are_those_of_the_whole_distributions(tiny, changed, bare, prompts):
    sequences = [tiny.encode(text) for text in TEXTS]
    a, b = rows_of(tiny, sequences), rows_of(changed, sequences)
    picked = torch.tensor([token for ids in sequences for token in ids[1:]])[:, None]
    differences = (b - a).gather(1, picked)[:, 0]

    result = document("compare", bare, changed.url, "--prompts", prompts, "--alternatives", len(tiny.pieces))
    assert (result["version"], result["tokens"], result["differs"], result["mismatches"]) == (1, len(picked), True, [])
    assert result["kl"] == pytest.approx(full_kl(a, b), rel=1e-3)
    assert result["top1_agreement"] == pytest.approx(float((a.argmax(-1) == b.argmax(-1)).double().mean()))
    assert result["perplexity_ratio"] == pytest.approx(math.exp(-differences.mean()), rel=1e-4)
    median = differences.abs().quantile(0.5, interpolation="lower")
    assert result["difference_p50"] == pytest.approx(float(median), rel=0.011)
    worst = [abs(token["difference"]) for token in result["worst_tokens"]]
    assert worst == pytest.approx(differences.abs().topk(10).values.tolist(), abs=1e-4)
    firsts = rows_of(tiny, [ids[:2] for ids in sequences]), rows_of(changed, [ids[:2] for ids in sequences])
    assert result["by_position"][0]["kl"] == pytest.approx(full_kl(*firsts), rel=1e-3)
    assert result["by_probability"][0]["tokens"] == int((a.gather(1, picked).exp() < 1e-4).sum())
    assert result["a"]["noise"]["kl"] == 0


def test_a_model_on_the_engine_is_like_itself_on_a_server(tiny, proxied):
    result = document("compare", tiny.name, proxied, "--max-kl", 1e-6)
    assert (result["prompts"], result["top1_agreement"], result["differs"]) == (16, 1, False)


def test_a_difference_within_a_sides_noise_is_none(tiny, proxied, prompts):
    noisy = Oracle(tiny.name)
    with served(noisy) as url:
        chance = torch.Generator().manual_seed(0)
        noisy.logits = lambda ids: tiny.logits(ids) + 0.02 * torch.randn(tiny.logits(ids).shape, generator=chance)
        result = document("compare", proxied, url, "--prompts", prompts, "--concurrency", 1)
    assert 1e-5 < result["kl"] < result["b"]["noise"]["kl"]
    assert (result["differs"], result["a"]["noise"]["kl"]) == (False, 0)


@pytest.mark.parametrize("row", [{"messages": QUESTION}, {"prompt": QUESTION}, {"prompt": TEXTS[0]}])
def test_both_score_the_reply_of_a(tiny, changed, proxied, tmp_path, row):
    ids = tiny.encode(TEXTS[0]) if row.get("prompt") == TEXTS[0] else tiny.encode_chat({"messages": QUESTION})
    first = len(ids)
    for _ in range(6):
        ids.append(int(tiny.logits(ids)[-1].argmax()))
    path = write_rows(tmp_path / "rows", [row])
    result = document("compare", proxied, changed.url, "--prompts", path, "--generate", "--max-tokens", 6)
    total = rows_of(changed, [ids], first).gather(1, torch.tensor(ids[first:])[:, None]).sum()
    assert result["b"]["perplexity"] == pytest.approx(math.exp(-total / 6), rel=1e-4)
    assert (result["tokens"], result["intervals"]["kl"], result["differs"]) == (6, None, None)


def test_of_a_finished_conversation_the_last_message_is_scored(tiny, proxied, tmp_path):
    path = write_rows(tmp_path / "rows", [{"messages": [*QUESTION, {"role": "assistant", "content": "Paris"}]}])
    result = document("compare", proxied, proxied, "--prompts", path)
    assert (result["tokens"], result["generated_prompts"]) == (len(tiny.encode("Paris<|end|>\n")), 0)


def test_max_kl_sets_the_status_and_text_stays_text(changed, proxied, prompts, tmp_path):
    write_rows(prompts, [{"prompt": "[b]<i>\x1b[2J"}])
    result = run("compare", proxied, changed.url, "--prompts", prompts, "--max-kl", 1e-5, "--html", tmp_path / "page")
    page = (tmp_path / "page").read_text()
    assert (result.exit_code, "--max-kl fails" in result.stderr) == (1, True)
    assert all(part in result.stdout for part in ("[b]<", "by position", "lower bound"))
    assert "[b]&lt;i&gt;\\x1b" in page
    assert "\x1b" not in result.stdout + page


@pytest.mark.parametrize(("row", "line"), [({"messages": QUESTION}, 2), ({"prompt": "the cat"}, None)])
def test_another_template_is_named(tiny, proxied, tmp_path, row, line):
    other = Oracle(tiny.name)
    other.tokenizer.chat_template = tiny.tokenizer.chat_template.replace("<|end|>\n", "<|end|>!")
    path = write_rows(tmp_path / "rows", [{"prompt": TEXTS[0]}, row])
    with served(other) as url:
        command = ["compare", proxied, url, "--prompts", path, "--max-tokens", 2, "--max-kl", 1]
        gated = run(*command, "--json", tmp_path / "out")
    assert (gated.exit_code, "differ in their chat template" in gated.stderr) == (1, True)
    (found,) = json.loads((tmp_path / "out").read_text())["mismatches"]
    assert (found["kind"], found["line"], found["a"][0][0], found["b"][0][0]) == ("chat_template", line, "\n", "!")
    assert "The chat templates differ" in gated.stdout


def test_another_split_is_named(tiny, proxied, prompts, tmp_path):
    folder = shutil.copytree(tiny.name, tmp_path / "model")
    definition = json.loads((folder / "tokenizer.json").read_text())
    definition["model"]["merges"] = [pair for pair in definition["model"]["merges"] if "".join(pair) != "ĠParis"]
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (found,) = document("compare", proxied, folder, "--prompts", prompts)["mismatches"]
    assert (found["kind"], found["line"], found["prompts"]) == ("tokenizer", 1, 1)
    assert (found["context"], found["a"][0]) == ("The capital of France is", " Paris")


def test_another_vocabulary_is_refused(proxied, tiny_sentencepiece, prompts):
    message = failure("compare", proxied, tiny_sentencepiece, "--prompts", prompts)
    assert "different tokenizers" in message
    assert 'line 1, at the start, A has "The"' in message


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffthe cat \r\n\r\nUn café".encode("utf-16-le")),
        ("a.jsonl", '\ufeff{"Prompt": "the cat", "id": 1}\r\n\r\n{"prompt": "Un café", "messages": null}'.encode()),
        ("a.csv", "id;prompt\n1;the cat\n2;Un café\n".encode()),
    ],
)
def test_files_as_people_save_them(tiny, proxied, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    result = document("compare", proxied, proxied, "--prompts", tmp_path / name)
    assert (result["prompts"], result["tokens"]) == (2, len(tiny.encode("the cat") + tiny.encode("Un café")) - 2)


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"\n", " is empty"),
        (b'{"prompt": "a"}\n\n{"prompt": ', ", line 3: it is not JSON"),
        (b'{"prompt": \n', ", line 1: it looks like JSON"),
        (b'{"text": "a"}', ", line 1: it needs either"),
        (b'{"prompt": [1, 2]}', ", line 1: its `prompt` is not text"),
        (b'{"messages": [{"role": "user"}]}', ", line 1: messages[0].content"),
        (b"a\ncaf\xe9", ", line 2: it is not UTF-8"),
        ("да нет".encode("utf-16-le"), ", line 1: it is not UTF-8"),
        (b'{"prompt": "a", "prompt": "b"}', ", line 1: it has two values"),
        pytest.param(b"a\n" + b"a" * 4_000_001, ", line 2: it has more than 4,000,000", id="long"),
    ],
)
def test_a_bad_line_is_named_before_any_call(tmp_path, content, named):
    (tmp_path / "rows").write_bytes(content)
    assert "rows" + named in failure("compare", NOWHERE, NOWHERE, "--prompts", tmp_path / "rows")


def test_each_side_gets_its_own_key_alone(tiny, prompts):
    servers = [SimulatedSglang(tiny, key=key) for key in ("first", "second")]
    with in_thread(servers[0]) as a, in_thread(servers[1]) as b:
        document("compare", a, b, "--prompts", prompts, "--api-key", "first", "--api-key", "second")
    keys = [{call.headers.get("authorization") for call in server.received} for server in servers]
    assert keys == [{"Bearer first"}, {"Bearer second"}]
