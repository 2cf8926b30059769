"""A calibration, as `logparity calibrate` writes it, and what it does to an answer (D5)."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from logparity_contract.entries import Json, softmax
from logparity_contract.rotation import floored_log

CALIBRATION_VERSION: Final = 1


class Calibration(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    version: Literal[1]
    model: str
    wording: int | None  # of decisions; None for a task with a prompt of its own
    question: str  # its digest, or that task's
    temperature: Annotated[float, Field(ge=1e-3, le=1e4)]
    prior: dict[str, Annotated[float, Field(gt=0, le=1)]] | None  # by label; None where each row has its own labels
    report: Json = Field(default_factory=dict)  # of the fit, for people

    @classmethod
    def read(cls, source: Path | Mapping[str, Any]) -> Self:
        """A `ValueError` names the file and the cause."""
        name = source if isinstance(source, Path) else "What was given"
        try:
            return cls.model_validate(json.loads(source.read_bytes()) if isinstance(source, Path) else source)
        except OSError as error:
            raise ValueError(f"Cannot read {name}: {error.strerror}.") from None
        except ValidationError as error:
            first = error.errors()[0]
            if first["loc"] == ("version",) and first["type"] != "missing":
                problem = f"has version {first['input']!r:.20}, and this release reads version {CALIBRATION_VERSION}"
                raise ValueError(f"{name} {problem}.") from None
            cause = ": ".join(map(str, (*first["loc"][:1], first["msg"])))
        except (ValueError, RecursionError) as error:
            cause = str(error)
        raise ValueError(f"{name} is not a calibration from `logparity calibrate` ({cause}).")

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.model_dump(exclude={"report"}), sort_keys=True).encode()).hexdigest()[:12]

    def fits(self, labels: Sequence[str]) -> bool:
        return self.prior is None or self.prior.keys() == set(labels)

    def apply(self, labels: Sequence[str], probabilities: Sequence[float]) -> list[float]:
        scores = [floored_log(probability) / self.temperature for probability in probabilities]
        if self.prior is not None:
            scores = [score + math.log(self.prior[label]) for score, label in zip(scores, labels, strict=True)]
        return softmax(scores)
