"""What the operator has decided."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from logparity_contract.calibration import Calibration
from logparity_contract.requests import Timing
from logparity_contract.sampling import Mode

_TELLING_LENGTH = 8
_STRUCK = "[key]"

# What a trajectory's next prompt follows where the two differ, as when the template drops earlier thoughts.
History = Literal["template", "sampled"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    mode: Mode = "raw"
    marks_inexact: bool = False
    pins_sampling: bool = False  # whether sampling fields that are left out get OpenAI's defaults
    timing: Timing = "auto"
    returns_ids: bool = False  # for requests that do not say
    names_weights: bool = False
    finds_ranks: bool = True
    allows_scoring: bool = True  # and steering, which shows any value by the point at which a pick changes
    max_calls: int = 20_000  # upstream, for one request
    max_tokens: int = 4_000_000


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    memory_bytes: int  # of this process
    body_bytes: int
    in_flight: int
    queued: int
    queue_seconds: float
    upload_seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Checks:
    canary_seconds: float  # 0 for no canary


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Keys:
    own: str | None = None  # what callers must show; their requests then carry the upstream's
    upstream: str | None = None
    trainer: str | None = None  # serves as `own` does, and alone reads trajectories and changes weights

    @property
    def upstream_authorization(self) -> str | None:
        return f"Bearer {self.upstream}" if self.upstream else None


@dataclass(frozen=True, slots=True, kw_only=True)
class Keeping:
    """Of trajectories."""

    file: Path
    history: History = "template"
    max_bytes: float = math.inf
    expiry_seconds: float = 7 * 86_400


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    policy: Policy
    limits: Limits
    keys: Keys
    pass_through: tuple[str, ...]
    is_embedded: bool  # as middleware, around an app that answers its other routes itself
    checkpoints: Path | None = None  # the folder from which the engine may load new weights
    calibrations: tuple[Calibration, ...] = ()  # of decisions


def without_key(text: str, authorization: str | None) -> str:
    """Servers quote a key whole, cut short or escaped, so any run of its characters is struck out."""
    key = (authorization or "").rpartition(" ")[2]
    length = min(len(key), _TELLING_LENGTH)
    runs = {key[start : start + length] for start in range(len(key) - length + 1)} if key else set()
    kept, struck_until = [], 0
    for at, character in enumerate(text):
        if text[at : at + length] in runs:
            kept += [_STRUCK] if at >= struck_until else []
            struck_until = at + length
        elif at >= struck_until:
            kept.append(character)
    return "".join(kept)
