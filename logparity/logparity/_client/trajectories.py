"""The clients' methods for trainers. They run on the background loop."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal
from urllib.parse import quote, urlencode

from logparity._client.connected import Connected
from logparity._files.objects import plain
from logparity._requests.asking import Asker
from logparity_contract import paths
from logparity_contract.entries import Json


@dataclass(frozen=True, slots=True, kw_only=True)
class Trajectory:
    """An agent's episode, as training samples.

    - `samples`: dictionaries with `token_ids`, `mask`, `logprobs` and `temperatures` of one length
    - `complete`: False if there are `problems`, such as a turn that was cut
    - `turns`: what became of each request, and why it opened a segment
    """

    id: str
    complete: bool
    problems: list[Json]
    finished: bool
    reward: float | None
    metadata: Json
    mode: str | None
    samples: list[Json] = field(repr=False)
    turns: list[Json] = field(repr=False)


def _path(id: str) -> str:
    return f"{paths.TRAJECTORIES}/{quote(id, safe='')}"


async def start_trajectory(self: Connected, id: str, *, history: Literal["template", "sampled"] | None = None) -> str:
    """Gives the base URL for an agent. A trajectory also starts by itself, with its first turn.

    - `history`: `"sampled"` keeps one sequence where the chat template would drop earlier thoughts
    """
    connection = self._connection()
    await Asker(connection).call("PUT", _path(id), {"history": history})
    return f"{connection.address.name}{_path(id)}/v1"


async def read_trajectory(self: Connected, id: str) -> Trajectory:
    """With its samples as they are now."""
    reply = await Asker(self._connection()).call("GET", _path(id) + "/samples")
    return Trajectory(**{one.name: reply[one.name] for one in fields(Trajectory)})


async def finish_trajectory(
    self: Connected, id: str, reward: float | None = None, *, metadata: Mapping[str, Any] | None = None
) -> Trajectory:
    """Sets its reward, and reads it. It takes no further turn."""
    # As text, since JSON would make null of a reward that is not a number.
    body = {"reward": None if reward is None else repr(float(reward)), "metadata": plain(dict(metadata or {}))}
    await Asker(self._connection()).call("POST", _path(id) + "/finish", body)
    return await read_trajectory(self, id)


async def verify_trajectory(self: Connected, id: str, *, max_tokens: int | None = None) -> Json:
    """Scores its samples again, and gives the `largest_gap` and `mean_gap` from the stored logprobs.

    - `max_tokens`: check only so many, evenly spread
    """
    return await Asker(self._connection()).call("POST", _path(id) + "/verify", {"max_tokens": max_tokens})


async def delete_trajectory(self: Connected, id: str) -> None:
    """Frees its room in the store, and its id."""
    await Asker(self._connection()).call("DELETE", _path(id))


async def list_trajectories(self: Connected) -> list[Json]:
    """Each one's `id` and `reward`, and whether it is `finished` and has been `read`."""
    found: list[Json] = []
    while True:
        query = urlencode({"after": found[-1]["id"] if found else ""})
        page = await Asker(self._connection()).call("GET", f"{paths.TRAJECTORIES}?{query}")
        found += page["data"]
        if not page["has_more"]:
            return found
