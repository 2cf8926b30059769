"""Seeded episodes at temperature 1.3, with respelled calls, dropped reasoning, retries, branches and compaction."""

import random
from collections import Counter

from tests.support.episodes import Episode, largest_gap, read_reply, respelled, samples_of, trained

QUESTIONS = ["What is the weather in Paris?"] * 4 + ["Hello", "Is snow cold?", "Show me an octopus."]


def test_a_sampled_history_stays_one_sequence(stage):
    """After a call, after an answer and after a cut, whatever the template would drop."""
    stage.proxy.put("/trajectories/sampled", json={"history": "sampled"})
    messages, sampled = [{"role": "user", "content": QUESTIONS[0]}], []
    for limit in (100, 100, 5, 100, 100):
        body = {"messages": messages, "tools": stage.tools, "temperature": 0, "max_tokens": limit}
        reply = stage.proxy.post("/trajectories/sampled/v1/chat/completions", json=body | {"return_token_ids": True})
        message, prompt, ids = read_reply(reply)
        sent = respelled(message, random.Random(0))
        results = [{"role": "tool", "tool_call_id": c["id"], "content": "sunny"} for c in sent.get("tool_calls") or ()]
        messages += [sent, *(results or [{"role": "user", "content": "Is snow cold?"}])]
        sampled += ids
    (sample,) = samples_of(stage.proxy, "sampled")["samples"]
    assert (sample["token_ids"], trained(sample)) == (prompt + ids, sampled)
    read = [token for token, is_trained in zip(sample["token_ids"], sample["mask"], strict=True) if not is_trained]
    for text in ("sunny", "Is snow cold?"):
        assert stage.text_of(read).count(text) == [message["content"] for message in messages[:-2]].count(text) > 0
    print(f"\n{stage.text_of(sample['token_ids'][sample['turns'][0]['start'] :])!r}")
    assert largest_gap(stage.oracle, [sample]) <= stage.setup.tolerance


def test_every_sampled_token_is_trained_once(stage, request):
    # torch's log_softmax adds terms one by one, and over 201,088 tokens at this temperature it loses up to 1.1e-3. The
    # servers call it too. The engine loses nothing there, so it is held to float32's pairwise sum, and more tightly.
    is_finer = stage.setup.server == "engine"
    seen, gap, tokens = Counter(), 0, 0
    for seed in range(request.config.getoption("--random") or 20):
        fields = {"tools": stage.tools, "temperature": 1.3, "logprobs_mode": stage.modes[seed % len(stage.modes)]}
        episode = Episode(stage.proxy, f"episode-{seed}", seed, fields, QUESTIONS, stage.text_of).play()
        found = samples_of(stage.proxy, episode.name)
        episode.check(found)
        seen += episode.seen
        gap = max(gap, largest_gap(stage.oracle, found["samples"], sums_pairwise=is_finer))
        tokens += sum(sum(sample["mask"]) for sample in found["samples"])
    print(f"\n{tokens} tokens, largest difference {gap:.1e}; {dict(seen)}")
    assert gap <= (1e-4 if is_finer else stage.setup.tolerance)
    assert all(seen[name] for name in ("calls", "retry", "branch", "compact", "continued"))
