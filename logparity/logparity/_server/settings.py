"""Every setting, once: the command's options, the variables and the middleware's arguments come from here."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ByteSize, ConfigDict, Field, ValidationError, field_validator, model_validator

from logparity._server.memory_limit import default_limit
from logparity_adapters import registry
from logparity_adapters.client.upstream import CallLimits
from logparity_adapters.options import EngineOptions
from logparity_contract import paths
from logparity_contract.calibration import Calibration
from logparity_contract.errors import SetupError, quoted
from logparity_contract.headers import fits_header
from logparity_contract.questions import WORDING
from logparity_contract.requests import Timing
from logparity_contract.sampling import Mode
from logparity_proxy.config import Checks, History, Keeping, Keys, Limits, Policy
from logparity_proxy.models.weights import UPDATING_PATHS, updates_weights
from logparity_proxy.web.passing import is_plain, matcher

DEFAULT_ENGINE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOCAL_SCORER = "local"
_POLICY, _KEEPING = Policy(), Keeping(file=Path())
_MIB = 2**20
_LEAST_MEMORY = 256 * _MIB
_SHARE_BESIDE_A_MODEL = 4  # the engine, or the app around the middleware, has the rest
_RL_PRESET = {
    "logprobs_mode": "temperature",
    "sampling_defaults": "openai",
    "return_token_ids": True,
    "return_weight_version": True,
}

Seconds = Annotated[float, Field(gt=0, le=10**7)]
Count = Annotated[int, Field(ge=1)]


def _setting(default: Any, meaning: str, shown_as: str | None = None, **details: Any) -> Any:
    return Field(default, description=meaning, title=shown_as, **details)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_of(name: str) -> str:
    return f"LOGPARITY_{name.upper()}"


class Settings(BaseModel):
    """What the command and the middleware share."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=(), allow_inf_nan=False)

    backend: str = _setting(registry.AUTO, f"One of: {', '.join(registry.BACKEND_NAMES)}.", "NAME")
    model: str | None = _setting(None, "The upstream's default model, or the one that the engine loads.", "NAME")
    tokenizer: str | None = _setting(None, "Where the model's name does not lead to one.", "NAME_OR_PATH")
    alias: list[str] | None = _setting(None, "Another name for a model. May be repeated.", "NAME=MODEL")
    pass_through: list[str] | None = _setting(
        None, "A further route to forward untouched; * matches any text. May be repeated.", "PATH"
    )
    api_key: str | None = _setting(
        None, "Callers must show this key, and their requests carry --upstream-api-key instead.", "KEY", repr=False
    )
    upstream_api_key: str | None = _setting(
        None, "For probes. Without --api-key, requests carry their caller's own.", "KEY", repr=False
    )
    upstream_ca: str | None = _setting(None, "Trust only these authorities for an https upstream or scorer.", "FILE")
    scorer: str | None = _setting(None, "Score on the bundled engine, or on another server.", "local|URL")
    scorer_model: str | None = _setting(None, "The scorer's model, if the served name does not lead to it.", "NAME")
    allow_logprob_token_ids: bool = _setting(
        False, "Faster choices on vLLM. Its V1 runner then corrupts other requests."
    )
    calibration: list[str] | None = _setting(
        None, "From `logparity calibrate`, for the question that it names. May be repeated.", "FILE"
    )

    preset: Literal["rl"] | None = _setting(None, "Other defaults, for trainers; an option that is given wins.")
    logprobs_mode: Mode = _setting("raw", "For requests that set no logprobs_mode.")
    on_inexact: Literal["refuse", "mark"] = _setting(
        "refuse", "Refuse a reply that misses a clause, or flag it as inexact."
    )
    sampling_defaults: Literal["server", "openai"] = _setting("server", "Whose defaults apply to fields left out.")
    logprobs_timing: Timing = _setting("auto", "Whether a stream's text waits for values that are measured again.")
    return_token_ids: bool = _setting(False, "For requests that do not set return_token_ids.")
    return_weight_version: bool = _setting(False, "Name the weights in each reply that has ids or values.")
    find_ranks: bool = _setting(True, "Spend calls on the ranks of prompt tokens that are not listed.")
    scoring: bool = _setting(True, "Let a caller learn the values of tokens that it chooses, or steer to them.")
    steering: bool = _setting(True, "The same switch as --scoring.")

    canary_interval: float = _setting(2.0, "Between checks of the profile under traffic; 0 for none.", "SECONDS", ge=0)
    audit_rate: float | None = _setting(
        None,
        "The share of replies that is scored again afterwards. Left out, 1% of the server's time.",
        "SHARE",
        ge=0,
        le=1,
    )

    max_memory: ByteSize | None = _setting(
        None, "For all workers, as in 1GiB. Left out, the container's limit.", "SIZE"
    )
    max_upstream_calls: Count = _setting(_POLICY.max_calls, "The budget of one request.")
    max_upstream_tokens: Count = _setting(_POLICY.max_tokens, "The budget of one request.")
    max_body_bytes: Count = _setting(32 * _MIB, "Of a request.")
    max_reply_bytes: Count = _setting(256 * _MIB, "Of an upstream reply, or of one event.")
    max_in_flight: Count = _setting(1024, "Requests that one worker serves at once.")
    max_queued: int = _setting(1024, "Further requests that may wait.", ge=0)
    queue_timeout: Seconds = _setting(30.0, "How long they may wait.", "SECONDS")
    upload_timeout: Seconds = _setting(60.0, "For a request's headers, and again for its body.", "SECONDS")
    connect_timeout: Seconds = _setting(5.0, "For each attempt to connect to the upstream.", "SECONDS")
    first_byte_timeout: Seconds = _setting(600.0, "For the first event, or for an unstreamed reply.", "SECONDS")
    idle_timeout: Seconds = _setting(120.0, "For each later part of the upstream's reply.", "SECONDS")

    device: str = _setting("auto", "The engine's: auto, cpu, cuda or cuda:N.", "NAME")
    dtype: str = _setting("float32", "The engine's: float32, bfloat16 or float16.", "NAME")
    cache_tokens: int | None = _setting(None, "The size of the engine's cache. Left out, memory decides.", ge=2)
    images: bool = _setting(False, "Have a model read images, where the engine would batch it for text alone.")

    @classmethod
    def load(cls, **given: Any) -> Self:
        """What is not given, or None, comes from its variable, or else is the default."""
        found = {name: os.environ.get(variable_of(name), "") for name in cls.model_fields}
        # A secret that expands to nothing must not leave the proxy open.
        for name in cls.model_fields.keys() & {"api_key", "trainer_key"}:
            if given.get(name) is None and os.environ.get(variable_of(name)) == "":
                raise SetupError(f"{variable_of(name)} is empty. Give it a key, or unset it.")
        # Kubernetes sets LOGPARITY_PORT=tcp://... in every pod beside a Service named logparity.
        values = {name: value for name, value in found.items() if value and not value.startswith("tcp://")}
        try:
            return cls.model_validate(values | {name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            name = str(first["loc"][0])
            source = variable_of(name) if name in values and given.get(name) is None else flag_of(name)
            raise SetupError(f"{source}: {first['msg']}.") from None

    @model_validator(mode="before")
    @classmethod
    def _with_preset(cls, given: dict[str, Any]) -> dict[str, Any]:
        return _RL_PRESET | given if given.get("preset") == "rl" else given

    @field_validator("alias", "pass_through", "calibration", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        """A variable holds several, with commas between them."""
        items = [given] if isinstance(given, str) else given
        if not (isinstance(items, list | tuple) and all(isinstance(item, str) for item in items)):
            return given
        return [part.strip() for item in items for part in item.split(",") if part.strip()]

    @property
    def aliases(self) -> dict[str, str]:
        aliases: dict[str, str] = {}
        for given in self.alias or ():
            name, _, model = map(str.strip, given.partition("="))
            if not (name and model):
                raise SetupError(f"--alias is {quoted(given)}; write it as NAME=MODEL.")
            if aliases.setdefault(name, model) != model:
                raise SetupError(f"--alias gives {quoted(name)} two models.")
        return aliases

    @property
    def calibrations(self) -> tuple[Calibration, ...]:
        found: dict[tuple[str, str], Calibration] = {}
        for name in self.calibration or ():
            try:
                calibration = Calibration.read(Path(name))
            except ValueError as error:
                raise SetupError(f"--calibration: {error}") from None
            if calibration.wording != WORDING:
                problem = f"--calibration: {name} was not fitted on wording {WORDING} of decisions."
                raise SetupError(problem, "Label with a task file that has a `question`, and calibrate that")
            if found.setdefault((calibration.model, calibration.question), calibration) != calibration:
                raise SetupError(f"--calibration: {name} is the second for its model and question.")
        return tuple(found.values())

    @property
    def passes_weights(self) -> bool:
        patterns = self.pass_through or []
        is_named = any(updates_weights("POST", pattern) for pattern in patterns)
        return is_named or any(map(matcher(patterns), UPDATING_PATHS))

    @property
    def engine(self) -> EngineOptions:
        return EngineOptions(device=self.device, dtype=self.dtype, cache_tokens=self.cache_tokens, images=self.images)

    @property
    def policy(self) -> Policy:
        return Policy(
            mode=self.logprobs_mode,
            marks_inexact=self.on_inexact == "mark",
            pins_sampling=self.sampling_defaults == "openai",
            timing=self.logprobs_timing,
            returns_ids=self.return_token_ids,
            names_weights=self.return_weight_version,
            finds_ranks=self.find_ranks,
            allows_scoring=self.scoring and self.steering,
            max_calls=self.max_upstream_calls,
            max_tokens=self.max_upstream_tokens,
        )

    @property
    def limits(self) -> Limits:
        return Limits(
            memory_bytes=self._memory_of_one_process,
            body_bytes=self.max_body_bytes,
            in_flight=self.max_in_flight,
            queued=self.max_queued,
            queue_seconds=self.queue_timeout,
            upload_seconds=self.upload_timeout,
        )

    @property
    def _memory_of_one_process(self) -> int:
        return default_limit() // _SHARE_BESIDE_A_MODEL if self.max_memory is None else self.max_memory

    @property
    def processes(self) -> int:
        return 1

    @property
    def checks(self) -> Checks:
        return Checks(canary_seconds=self.canary_interval)

    @property
    def call_limits(self) -> CallLimits:
        return CallLimits(
            first_byte_seconds=self.first_byte_timeout,
            idle_seconds=self.idle_timeout,
            max_reply_bytes=self.max_reply_bytes,
        )

    @property
    def keys(self) -> Keys:
        return Keys(own=self.api_key, upstream=self.upstream_api_key)

    @property
    def has_upstream(self) -> bool:
        return True

    @property
    def runs_engine(self) -> bool:
        return not self.has_upstream or self.scorer == LOCAL_SCORER

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.backend not in registry.BACKEND_NAMES:
            raise SetupError(f"--backend is {quoted(self.backend)}; use one of {', '.join(registry.BACKEND_NAMES)}.")
        if self.has_upstream and self.backend == registry.ENGINE:
            raise SetupError("--backend engine runs the model here, so it takes no --upstream.")
        if not self.has_upstream and self.backend not in (registry.AUTO, registry.ENGINE):
            raise SetupError(f"--backend {self.backend} needs --upstream URL.")
        if self.scorer and not self.has_upstream:
            raise SetupError("--scorer needs --upstream URL; the bundled engine scores by itself.")
        if self.scorer not in (None, LOCAL_SCORER) and not str(self.scorer).startswith(("http://", "https://")):
            raise SetupError(f"--scorer must be `{LOCAL_SCORER}` or a URL such as http://HOST:PORT.")
        if not self.runs_engine and self.engine != EngineOptions():
            raise SetupError(
                "--device, --dtype, --cache-tokens and --images are for the engine, not for an --upstream."
            )
        if self.max_memory is not None and self._memory_of_one_process < _LEAST_MEMORY:
            raise SetupError("--max-memory must be at least 256MiB for each worker.")
        for name in ("api_key", "upstream_api_key", "trainer_key"):
            if (key := getattr(self, name, None)) is not None and not (key and key == key.strip() and fits_header(key)):
                raise SetupError(f"{flag_of(name)} is empty, or holds a line break or another character unfit for it.")
        return self

    @model_validator(mode="after")
    def _names_and_routes_fit(self) -> Self:
        aliases, _ = self.aliases, self.calibrations
        if chained := next((model for model in aliases.values() if aliases.get(model, model) != model), None):
            raise SetupError(f"--alias uses {quoted(chained)} both as a name and as a model.")
        for pattern in self.pass_through or ():
            if not (pattern in ("*", "/") or is_plain(pattern.replace("*", "x"))):
                raise SetupError(f"--pass-through is {quoted(pattern)}; give a path such as /pause or /update_*.")
            if pattern in paths.RESERVED:
                raise SetupError(f"--pass-through cannot name {pattern}, which the proxy must answer itself.")
        if self.pass_through and not self.has_upstream:
            raise SetupError("--pass-through needs --upstream URL; the bundled engine has no further routes.")
        if self.passes_weights and self.scorer:
            raise SetupError("--pass-through lets weights change, and --scorer would keep the old ones. Leave out one.")
        return self


class ServeSettings(Settings):
    """With those of a process of its own."""

    upstream: str | None = _setting(None, "The server's URL. Without one, the bundled engine serves.", "URL")
    host: str = _setting("127.0.0.1", "The address to listen on.", "ADDRESS")
    port: int = _setting(8080, "The port to listen on; 0 takes a free one.", ge=0, le=65535)
    workers: Count = _setting(1, "Processes that share the port.", le=256)
    send_timeout: Seconds = _setting(60.0, "For a client that has stopped reading.", "SECONDS")
    drain_timeout: float = _setting(30.0, "For requests under way after SIGTERM.", "SECONDS", ge=0, le=10**7)
    log_format: Literal["auto", "text", "json"] = _setting("auto", "auto is text on a terminal, and JSON elsewhere.")
    access_log: bool = _setting(True, "Log a line for each request.")
    checkpoints: Path | None = _setting(
        None, "Let POST /update_weights_from_disk load new weights into the engine from inside this folder.", "FOLDER"
    )
    trajectories: Path | None = _setting(
        None, "Keep agents' turns at /trajectories/ID/v1 in this SQLite file, as training samples.", "FILE"
    )
    trajectory_history: History = _setting(
        _KEEPING.history, "Where the template drops earlier thoughts: follow it, or keep all that was sampled."
    )
    trajectory_max_size: ByteSize = _setting(
        "10GiB", "Of that file. Past it, turns are refused.", "SIZE", validate_default=True
    )
    trajectory_expiry: Seconds = _setting(
        _KEEPING.expiry_seconds, "How long a trajectory stays once it has been read.", "SECONDS"
    )
    trainer_key: str | None = _setting(None, "Only this key reads trajectories and changes weights.", "KEY", repr=False)

    @property
    def keys(self) -> Keys:
        return Keys(own=self.api_key, upstream=self.upstream_api_key, trainer=self.trainer_key)

    @property
    def keeping(self) -> Keeping | None:
        if self.trajectories is None:
            return None
        return Keeping(
            file=self.trajectories,
            history=self.trajectory_history,
            max_bytes=self.trajectory_max_size,
            expiry_seconds=self.trajectory_expiry,
        )

    @property
    def has_upstream(self) -> bool:
        return bool(self.upstream)

    @property
    def processes(self) -> int:
        return self.workers

    @property
    def _memory_of_one_process(self) -> int:
        if self.runs_engine:
            return super()._memory_of_one_process
        return (default_limit() if self.max_memory is None else self.max_memory) // self.workers

    @model_validator(mode="after")
    def _checkpoints_fit(self) -> Self:
        if self.checkpoints is not None and self.has_upstream:
            raise SetupError("--checkpoints is for the bundled engine. A server's own routes need --pass-through.")
        if self.checkpoints is not None and not self.checkpoints.is_dir():
            raise SetupError(f"--checkpoints is {quoted(str(self.checkpoints))}, which is no folder.")
        return self

    @model_validator(mode="after")
    def _trainer_has_a_key_of_its_own(self) -> Self:
        if self.trajectories and self.api_key and not self.trainer_key:
            raise SetupError("--trajectories with --api-key needs --trainer-key, so that no agent can set its reward.")
        if self.trainer_key and self.trainer_key in (self.api_key, None if self.api_key else self.upstream_api_key):
            raise SetupError("--trainer-key is a key that agents have too. Give it another.")
        return self

    @model_validator(mode="after")
    def _workers_fit(self) -> Self:
        if self.workers > 1 and self.runs_engine:
            raise SetupError("--workers would load the bundled engine once in each. Leave it out.")
        if self.workers > 1 and self.passes_weights:
            raise SetupError("--pass-through lets weights change, and only one of --workers would know. Leave out one.")
        return self
