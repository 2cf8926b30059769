import math

import pytest
import torch

from tests.command.running import NOWHERE, document, failure, run, write_rows


def sampled(oracle, shown, count=8, noise=0.0):
    """Rollouts whose values are those of a sampler with the `shown` settings."""
    chance, rows = torch.Generator().manual_seed(0), []
    for _ in range(count):
        prompt, tokens, values = oracle.encode("The capital of"), [], []
        for _ in range(16):
            logits = oracle.logits(prompt + tokens)[-1]
            logits = logits + noise * torch.randn(logits.shape, generator=chance)
            row = oracle.sampling_logits(logits, shown, tokens).log_softmax(-1)
            tokens.append(int(torch.multinomial(row.exp(), 1, generator=chance)))
            values.append(float(row[tokens[-1]]))
        rows.append({"prompt_token_ids": prompt, "token_ids": tokens, "logprobs": values})
    return rows


@pytest.fixture
def compared(proxied, tmp_path):
    return lambda rows: document("compare", "--rollouts", write_rows(tmp_path / "rows", rows), proxied)


@pytest.mark.parametrize("noise", [0, 0.02])
@pytest.mark.parametrize(
    ("shown", "meaning", "temperature"),
    [
        ({}, "raw", None),
        ({"temperature": 0.7}, "tempered", 0.7),
        ({"temperature": 1.33}, "tempered", 1.33),
        ({"temperature": 0.7, "top_p": 0.8}, "truncated", 0.7),
        ({"top_k": 5}, "truncated", 1),
        ({"top_k": 1}, "truncated", None),
    ],
)
def test_the_meaning_is_found(tiny, compared, shown, meaning, temperature, noise):
    found = compared(sampled(tiny, shown, noise=noise))["diagnosis"]
    assert (found["meaning"], found["temperature"]) == (meaning, pytest.approx(temperature, abs=0.02)), found


@pytest.mark.parametrize(("shift", "shown", "unshifted"), [(1, {}, "raw"), (-1, {"temperature": 0.7}, "tempered")])
def test_a_shift_is_found(tiny, compared, shift, shown, unshifted):
    rows = sampled(tiny, shown)
    for row in rows:
        row["logprobs"] = [None, *row["logprobs"][:-1]] if shift == 1 else [*row["logprobs"][1:], 0.0]
    found = compared(rows)["diagnosis"]
    assert (found["meaning"], found["shift"], found["unshifted"]) == ("shifted", shift, unshifted)


def test_no_meaning_is_claimed_for_another_model_or_a_few_tokens(tiny, compared):
    assert compared(sampled(tiny, {}, noise=0.5))["diagnosis"]["meaning"] == "unknown"
    few = {"prompt_token_ids": [5], "token_ids": [6, 7], "logprobs": [-1, -9999.0]}
    assert compared([few, few])["diagnosis"]["meaning"] == "undecided"


def test_ratios_are_the_models(tiny, compared):
    rows, logs = sampled(tiny, {"temperature": 0.7}), []
    for row in rows:
        ids, first = row["prompt_token_ids"] + row["token_ids"], len(row["prompt_token_ids"])
        raw = tiny.logprobs(ids)[first - 1 : -1].gather(1, torch.tensor(row["token_ids"])[:, None])[:, 0]
        logs.append(raw.double() - torch.tensor(row["logprobs"]))
    logs, result = torch.stack(logs), compared(rows)
    for name, ratios in (("token_ratios", logs.flatten().exp()), ("rollout_ratios", logs.sum(1).exp())):
        effective = ratios.sum() ** 2 / ratios.square().sum()
        expected = {"effective_sample_size": effective, "mean": ratios.mean(), "min": ratios.min(), "max": ratios.max()}
        assert {key: result[name][key] for key in expected} == pytest.approx(
            {k: float(v) for k, v in expected.items()}, rel=1e-3
        )
        median = ratios.log().quantile(0.5, interpolation="lower")
        assert math.log(result[name]["p50"]) == pytest.approx(float(median), rel=0.011)
    assert result["kl"] == pytest.approx(float((logs.exp() - 1 - logs).mean()), rel=1e-3)


def test_saved_replies_are_rollouts(proxied, tmp_path):
    from tests.support.serving import client_for
    from tests.support.wire import CHAT, LEGACY

    asked = {
        "temperature": 0.7,
        "max_tokens": 12,
        "n": 2,
        "seed": 1,
        "return_token_ids": True,
        "logprobs_mode": "temperature",
    }
    with client_for(proxied) as client:
        replies = [
            client.post(LEGACY, json=asked | {"prompt": "[b]<i>\x1b", "logprobs": 0}).json(),
            client.post(CHAT, json=asked | {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}).json(),
        ]
    path = write_rows(tmp_path / "replies.jsonl", replies)
    result = run("compare", "--rollouts", path, proxied, "--html", tmp_path / "page", "--max-kl", 0.001)
    assert result.exit_code == 0
    for shown in (result.stdout, (tmp_path / "page").read_text()):
        assert all(part in shown for part in ("of 4 rollouts", "are tempered at temperature 0.70", "effective sample"))
        assert "\x1b" not in shown


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"logprobs": [-1]}, "it has 2 sampled tokens and 1 logprobs"),
        ({"logprobs": [-1, 14.5]}, "its `logprobs[1]` is 14.5"),
        ({"logprobs": [-1, "-2"]}, "its `logprobs[1]` is not a number"),
        ({"token_ids": [1, -100]}, "its `token_ids` is not a list of token ids"),
        ({"loss_mask": [1]}, "its `loss_mask` has 1 places, for 2 tokens or 3 in all"),
        ({"loss_mask": [1, 2]}, "its `loss_mask` is not a list of 0 and 1"),
        ({"prompt_token_ids": None}, "it has no `prompt_token_ids`"),
        ({"output_ids": [3, 4]}, "it has `token_ids` and `output_ids`, which differ"),
    ],
)
def test_a_bad_line_is_named_before_any_call(tmp_path, change, named):
    good = {"prompt_token_ids": [5], "token_ids": [6, 7], "logprobs": [-1, -2]}
    assert f"rows, line 2: {named}" in failure(
        "compare", "--rollouts", write_rows(tmp_path / "rows", [good, good | change]), NOWHERE
    )


def test_an_id_outside_the_vocabulary_is_named(proxied, tmp_path):
    path = write_rows(tmp_path / "rows", [{"prompt_ids": [5], "completion_ids": [99999.0], "logprobs": [-1]}])
    assert all(part in failure("compare", "--rollouts", path, proxied) for part in ("rows, line 1", "id 99999"))


def gate(proxied, tmp_path, rows, limit=1e-4):
    return run("compare", "--rollouts", write_rows(tmp_path / "rows", rows), proxied, "--max-kl", limit).exit_code


@pytest.mark.parametrize("shown", [{}, {"temperature": 0.7}, {"temperature": 1.3}, {"temperature": 0.7, "top_k": 5}])
def test_the_gate_takes_values_as_they_are_meant(tiny, proxied, tmp_path, shown):
    exact = sampled(tiny, shown)
    assert gate(proxied, tmp_path, exact) == 0
    assert gate(proxied, tmp_path, sampled(tiny, shown, noise=0.15)) == 1
    exact[0]["logprobs"][3] -= 3  # too few to change the meaning that is found
    assert gate(proxied, tmp_path, exact) == 1


def test_shifted_values_never_pass_the_gate(tiny, proxied, tmp_path):
    rows = [row | {"logprobs": [None, *row["logprobs"][:-1]]} for row in sampled(tiny, {})]
    assert gate(proxied, tmp_path, rows, limit=1e9) == 1


@pytest.mark.parametrize(
    "masks",
    [
        lambda prompt: {"loss_mask": [1] * 16 + [0] * 4},
        lambda prompt: {"loss_mask": [0] * prompt + [1] * 16 + [0] * 4},
        lambda prompt: {"response_mask": [True] * 16 + [False] * 4},
        lambda prompt: {"completion_mask": [1.0] * 18 + [0.0] * 2, "tool_mask": [1] * 16 + [0, 0, 1, 1]},
    ],
)
def test_masked_tokens_are_left_out(tiny, compared, masks):
    rows = sampled(tiny, {})
    for row in rows:
        row |= {"token_ids": row["token_ids"] + [77] * 4, "logprobs": row["logprobs"] + [0.0, 0.0, 1.0, 0.0]}
        row |= masks(len(row["prompt_token_ids"]))
    result = compared(rows)
    assert [result[key] for key in ("tokens", "masked_tokens", "skipped_tokens")] == [128, 32, 0]
    assert (result["diagnosis"]["meaning"], result["kl"] < 1e-6) == ("raw", True)


def test_padding_is_not_read_and_an_unknown_mask_is_named(tiny, compared):
    rows = sampled(tiny, {})
    for row in rows:
        prompt = row["prompt_token_ids"]
        row |= {"prompt_token_ids": [9, 9, *prompt], "prompt_mask": [0, 0] + [1] * len(prompt), "odd_mask": []}
    result = compared(rows)
    assert (result["kl"] < 1e-6, result["unknown_masks"]) == (True, ["odd_mask"])
