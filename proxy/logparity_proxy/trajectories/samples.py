"""Makes a trajectory's training samples: one for each path through a segment (J5)."""

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from logparity_contract.entries import Json
from logparity_proxy.trajectories.records import (
    ID_BYTES,
    Reason,
    Reply,
    Status,
    Trajectory,
    Turn,
    tokens_of,
    unpacked,
)

FORMAT_VERSION = 1


@dataclass(slots=True)
class Path:
    """The turns that one sample trains on. A branch's start is in its tokens, and is trained in an earlier one."""

    turns: list[int]
    segment: int
    reason: Reason


def paths_of(trajectory: Trajectory) -> list[Path]:
    replies, repeats = trajectory.replies, _repeats(trajectory)
    paths: list[Path] = []
    path_of: dict[int, Path] = {}
    segments = 0
    for number, reply in replies.items():
        if number in repeats:
            continue
        if reply.reason is not None:
            path, segments = Path([], segments, reply.reason), segments + 1
        else:
            assert reply.parent is not None
            parent = repeats.get(reply.parent, reply.parent)
            path = path_of[parent]
            path = path if path.turns[-1] == parent else Path([], path.segment, path.reason)
        if not path.turns:
            paths.append(path)
        path.turns.append(number)
        path_of[number] = path
    return paths


def _repeats(trajectory: Trajectory) -> dict[int, int]:
    """With a seed or at temperature 0, a request that is sent again makes the same draw. Each with its first turn."""
    replies, repeats = trajectory.replies, {}
    first: dict[object, Turn] = {}
    for turn in trajectory.turns:
        reply = replies.get(turn.number)
        if reply is not None and ("seed" in reply.sampling or not reply.sampling["temperature"]):
            same = first.setdefault((turn.body, reply.length, reply.sampled, reply.weights), turn)
            if same.request != turn.request and tokens_of(replies[same.number], replies) == tokens_of(reply, replies):
                repeats[turn.number] = same.number
    return repeats


def problems_of(trajectory: Trajectory) -> list[Json]:
    """What keeps the samples from being the whole episode, exactly."""
    answered = {turn.conversation: turn.number for turn in trajectory.turns if turn.status == Status.DONE}
    problems = []
    for turn in trajectory.turns:
        found = []
        if turn.status == Status.RUNNING or (
            turn.status == Status.CUT and answered.get(turn.conversation, -1) < turn.number
        ):
            found.append(turn.status)
        if turn.reply is not None and turn.status == Status.DONE:
            found += [Reason.UNKNOWN_HISTORY] if turn.reply.reason is Reason.UNKNOWN_HISTORY else []
            found += ["inexact"] if turn.reply.inexact else []
        problems += [{"turn": turn.number, "problem": problem} for problem in found]
    return problems


def summary(trajectory: Trajectory) -> Json:
    """All but the samples."""
    problems, repeats = problems_of(trajectory), _repeats(trajectory)
    return {
        "version": FORMAT_VERSION,
        "id": trajectory.id,
        "complete": not problems,
        "problems": problems,
        "finished": trajectory.is_finished,
        "reward": trajectory.reward,
        "metadata": trajectory.metadata,
        "mode": trajectory.mode,
        "history": trajectory.history,
        "turns": [_about(turn, "repeat" if turn.number in repeats else turn.status) for turn in trajectory.turns],
    }


def _about(turn: Turn, status: str) -> Json:
    about: Json = {"turn": turn.number, "status": status}
    if (reply := turn.reply) is not None:
        about |= {"parent": reply.parent, "opens_segment": reply.reason, "message": reply.message}
        about |= {"sampling": reply.sampling, "inexact": reply.inexact}
        about |= {"token_ids": unpacked(reply.sampled)} if status == Status.CUT else {}
    return about


def samples(trajectory: Trajectory) -> Iterator[Json]:
    """One at a time, since together they can be far larger than what is stored."""
    replies, is_complete = trajectory.replies, not problems_of(trajectory)
    for index, path in enumerate(paths_of(trajectory)):
        yield {
            "version": FORMAT_VERSION,
            "trajectory": trajectory.id,
            "sample": index,
            "segment": path.segment,
            "reason": path.reason,
            "complete": is_complete,
            "reward": trajectory.reward,
            "metadata": trajectory.metadata,
            "mode": trajectory.mode,
            **_columns(path, replies),
        }


def _columns(path: Path, replies: Mapping[int, Reply]) -> Json:
    last = replies[path.turns[-1]]
    mask, logprobs, temperatures, turns = [0] * last.length, [0.0] * last.length, [1.0] * last.length, []
    for number in path.turns:
        reply = replies[number]
        count = len(reply.sampled) // ID_BYTES
        span = slice(reply.length - count, reply.length)
        mask[span], logprobs[span] = [1] * count, array("d", reply.logprobs)
        temperatures[span] = [reply.temperature] * count
        about = {"turn": number, "start": span.start, "end": span.stop}
        turns.append(about | {"finish_reason": reply.finish, "weight_version": reply.weights})
    return {
        "model": last.model,
        "token_ids": unpacked(tokens_of(last, replies)),
        "mask": mask,
        "logprobs": logprobs,
        "temperatures": temperatures,
        "weight_versions": list(dict.fromkeys(turn["weight_version"] for turn in turns)),
        "turns": turns,
    }
