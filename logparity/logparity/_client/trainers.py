"""Training samples in the shapes that trainers take."""

import math
from collections.abc import Iterable, Iterator

from logparity._client.trajectories import Trajectory
from logparity._errors import CommandError, as_public
from logparity_contract.entries import Json

Samples = Trajectory | Iterable[Trajectory | Json]


@as_public()
def for_trl(samples: Samples, *, temperature: float | None = None, allow_incomplete: bool = False) -> Json:
    """What TRL's `rollout_func` returns, with a row for each trajectory. `reward` reaches its reward functions.

    - `samples`: trajectories, or the rows of an export
    - `temperature`: the trainer's, if the samples are to be checked against it
    - `allow_incomplete`: take trajectories that are not `complete`
    """
    batch: Json = {name: [] for name in ("prompt_ids", "completion_ids", "logprobs", "env_mask", "reward")}
    for sample in _checked(samples, temperature, allow_incomplete):
        if sample["sample"]:
            cause = "a branch" if sample["segment"] == 0 else sample["reason"]
            remedy = ' Start it with history="sampled".' if cause in ("thoughts_dropped", "template") else ""
            raise CommandError(
                f"TRL takes one sequence for each rollout, and {_name(sample)} has more ({cause}).{remedy}"
            )
        for column, value in zip(batch.values(), (*_split(sample), sample["reward"]), strict=True):
            column.append(value)
    return batch


@as_public()
def for_verl(samples: Samples, *, temperature: float | None = None, allow_incomplete: bool = False) -> list[Json]:
    """The arguments of verl's `AgentLoopOutput`, for each sample. The options are those of `for_trl`."""
    names = ("prompt_ids", "response_ids", "response_logprobs", "response_mask")
    return [
        dict(zip(names, _split(sample), strict=True))
        | {"reward_score": sample["reward"], "num_turns": 2 * len(sample["turns"]), "metrics": {}}
        for sample in _checked(samples, temperature, allow_incomplete)
    ]


@as_public()
def for_prime_rl(samples: Samples, env_name: str, *, allow_incomplete: bool = False) -> list[Json]:
    """The arguments of prime-rl's `TrainingSample`, for each sample. Advantages are left to the caller."""
    return [
        {name: sample[name] for name in ("token_ids", "logprobs", "temperatures")}
        | {"mask": list(map(bool, sample["mask"])), "env_name": env_name}
        for sample in _checked(samples, None, allow_incomplete)
    ]


def _checked(given: Samples, temperature: float | None, allow_incomplete: bool) -> Iterator[Json]:
    for item in [given] if isinstance(given, Trajectory) else given:
        if isinstance(item, Trajectory) and not item.samples:
            raise CommandError(f"The trajectory {item.id!r} has no turn whose reply has ended.")
        for sample in item.samples if isinstance(item, Trajectory) else [item]:
            if not (sample["complete"] or allow_incomplete):
                raise CommandError(f"{_name(sample)} is not complete. See its `problems`, or pass allow_incomplete.")
            _check_temperatures(sample, temperature)
            yield sample


def _check_temperatures(sample: Json, wanted: float | None) -> None:
    """All three trainers divide their logits by the temperature, so raw values would give wrong ratios."""
    for used in {value for value, is_trained in zip(sample["temperatures"], sample["mask"], strict=True) if is_trained}:
        if sample["mode"] == "raw" and used != 1:
            remedy = "Start the proxy with --logprobs-mode temperature"
            raise CommandError(f"{_name(sample)} has raw logprobs, and was sampled at temperature {used}. {remedy}.")
        if wanted is not None and not math.isclose(used, wanted):
            raise CommandError(f"{_name(sample)} was sampled at temperature {used}, and the trainer's is {wanted}.")


def _split(sample: Json) -> tuple[list[int], list[int], list[float], list[int]]:
    """The prompt's ids, and the ids, logprobs and mask from the first trained token on."""
    first = sample["turns"][0]["start"]
    return sample["token_ids"][:first], sample["token_ids"][first:], sample["logprobs"][first:], sample["mask"][first:]


def _name(sample: Json) -> str:
    return f"trajectory {sample['trajectory']!r}"
