"""The trainer's side: the clients' methods, the trainers' shapes, `export` and `compare --rollouts`."""

import asyncio
import json

import pyarrow.parquet
import pytest
from typer.testing import CliRunner

import logparity
from logparity._cli import app
from tests.support.mock_vllm import true_value
from tests.trajectories.agent import THOUGHT, WORD, Agent, user

ASK = [user("<b>Weather?</b>")]


@pytest.fixture
def client(proxy):
    with logparity.Client(str(proxy.base_url)) as client:
        yield client


def two_turns(agent, *thought, **fields):
    first = agent.turn(ASK, *thought, "<i>", WORD, **fields)
    prompt = agent.prompt
    agent.turn([*ASK, first, user("More")], WORD, **fields)
    return prompt


def test_the_shapes_that_trainers_take(agent, client):
    assert client.start_trajectory(agent.name) == agent.url
    prompt = two_turns(agent)
    trajectory = client.finish_trajectory(agent.name, 0.25)
    first, second = agent.sampled
    between = agent.prompt[len(prompt + first) :]
    ids, mask = first + between + second, [1] * len(first) + [0] * len(between) + [1] * len(second)
    values = [true_value(token) * is_trained for token, is_trained in zip(ids, mask, strict=True)]
    batch = {
        "prompt_ids": [prompt],
        "completion_ids": [ids],
        "logprobs": [values],
        "env_mask": [mask],
        "reward": [0.25],
    }
    assert logparity.for_trl([trajectory]) == logparity.for_trl(trajectory.samples) == batch
    (verl,) = logparity.for_verl(trajectory)
    assert [verl[f"response_{name}"] for name in ("ids", "mask", "logprobs")] == [ids, mask, values]
    assert (verl["prompt_ids"], verl["reward_score"], verl["num_turns"], verl["metrics"]) == (prompt, 0.25, 4, {})
    (prime,) = logparity.for_prime_rl(trajectory, "weather")
    assert prime.keys() == {"token_ids", "mask", "logprobs", "temperatures", "env_name"}
    assert (prime["token_ids"], prime["mask"][-1] is True) == (prompt + ids, True)


@pytest.mark.parametrize(
    ("play", "options", "named"),
    [
        (lambda agent: two_turns(agent, THOUGHT), {}, 'history="sampled"'),
        (lambda agent: two_turns(agent, temperature=0.5), {}, "--logprobs-mode temperature"),
        (two_turns, {"temperature": 0.7}, "the trainer's is 0.7"),
        (lambda agent: agent.turn([*ASK, {"role": "assistant", "content": "Hm"}, *ASK], "A"), {}, "not complete"),
        (lambda agent: agent.proxy.put(agent.root), {}, "no turn"),
    ],
)
def test_what_would_train_wrongly_is_refused(agent, client, play, options, named):
    play(agent)
    with pytest.raises(logparity.LogparityError, match=named):
        logparity.for_trl([client.read_trajectory(agent.name)], **options)


def test_the_async_client(agent):
    two_turns(agent)

    async def work():
        async with logparity.AsyncClient(str(agent.proxy.base_url)) as client:
            with pytest.raises(logparity.LogparityError, match="reward"):
                await client.finish_trajectory(agent.name, float("nan"))
            assert (await client.verify_trajectory(agent.name))["largest_gap"] == 0
            assert agent.name in [one["id"] for one in await client.list_trajectories()]
            await client.delete_trajectory(agent.name)
            await client.read_trajectory(agent.name)

    with pytest.raises(logparity.LogparityError) as raised:
        asyncio.run(work())
    assert raised.value.code == "trajectory_not_found"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize("name", ["samples.jsonl", "samples.parquet"])
def test_an_export_has_the_samples_and_compare_shows_them(server, own_proxy, tmp_path, name):
    output, page = tmp_path / name, tmp_path / "page.html"
    with own_proxy() as proxy:
        agents = [Agent(proxy, server, name) for name in ("a", "b")]
        for agent in agents:
            two_turns(agent, THOUGHT)
        proxy.post("/trajectories/a/finish", json={"reward": 1, "metadata": {"task": 3}})
        wanted = [sample for agent in agents for sample in agent.read()["samples"]]
        ended = run("export", proxy.base_url, "--output", output)
        assert "Wrote 4 samples with 60 trained tokens, of 2 trajectories" in ended.stdout
        assert "without a reward: 1" in ended.stderr
        assert "exists already" in run("export", proxy.base_url, "--output", output).stderr
        compared = run("compare", "--rollouts", output, proxy.base_url, "--html", page, "--json", "-")
    if name.endswith("jsonl"):
        assert list(map(json.loads, output.read_text().splitlines())) == wanted
    else:
        rows = pyarrow.parquet.read_table(output).to_pylist()
        assert [row | {"metadata": json.loads(row["metadata"])} for row in rows] == wanted
    assert run("export", tmp_path / "runs.db", "--output", tmp_path / f"again-{name}").exit_code == 0
    assert (tmp_path / f"again-{name}").read_bytes() == output.read_bytes()
    result = json.loads(compared.stdout)
    assert (result["tokens"], result["kl"], len(result["trajectory"])) == (60, 0, 2)
    shown = page.read_text()
    assert "&lt;b&gt;Weather?" in shown
    assert "assistant\n<mark> w300&lt;/s&gt;</mark>" in shown
    assert "thoughts_dropped" in shown


def test_a_failed_export_leaves_no_file(proxy, tmp_path):
    assert (
        "no trajectory 'none'" in run("export", proxy.base_url, "--id", "none", "--output", tmp_path / "a.jsonl").stderr
    )
    assert "is not a file" in run("export", tmp_path / "none.db", "--output", tmp_path / "a.jsonl").stderr
    assert list(tmp_path.iterdir()) == []
