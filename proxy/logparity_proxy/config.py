"""What the operator has decided."""

from dataclasses import dataclass

from logparity_contract.influences import Mode


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    mode: Mode = "raw"
    marks_inexact: bool = False
    pins_sampling: bool = False  # whether sampling fields that are left out get OpenAI's defaults
    allows_scoring: bool = True
    max_calls: int = 20_000  # upstream, for one request
    max_tokens: int = 4_000_000


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    body_bytes: int
    in_flight: int
    queued: int
    queue_seconds: float
    upload_seconds: float


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class Keys:
    own: str | None = None  # what callers must show; their requests then carry the upstream's
    upstream: str | None = None

    @property
    def upstream_authorization(self) -> str | None:
        return f"Bearer {self.upstream}" if self.upstream else None


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    policy: Policy
    limits: Limits
    keys: Keys
    metrics_path: str


def fits_header(value: str) -> bool:
    return value.isascii() and value.isprintable()
