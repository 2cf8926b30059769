"""The field `think`, which `/v1/choices`, decisions and task files share (S9)."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

MAX_THOUGHTS = 16


class Think(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    max_tokens: Annotated[int, Field(ge=1, lt=2**31)] = 512
    temperature: Annotated[float, Field(ge=0, le=2)] = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    samples: Annotated[int, Field(ge=1, le=MAX_THOUGHTS)] = 1

    def model_post_init(self, _context: Any, /) -> None:
        if self.samples > 1 and not self.temperature:
            raise ValueError("several `samples` need a `temperature` above 0, or they would all be one thought")


def _from_switch(given: Any) -> Any:
    """A task file's values are text."""
    if isinstance(given, bool | str):
        return {"true": {}, "false": None}.get(str(given).lower(), given)
    return given


MayThink = Annotated[Think | None, BeforeValidator(_from_switch)]
