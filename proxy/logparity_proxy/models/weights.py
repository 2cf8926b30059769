"""Follows the weight updates that pass through the proxy, so that no reply mixes two models (F6)."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import contextmanager

from logparity_contract import paths
from logparity_contract.caller import Updates

_UPDATING = re.compile(
    r"update_weight|weight_update|load_lora|lora-adapters|collective_rpc|checkpoint/restore"
    r"|/sleep|/wake_up|_memory_occupation|/api/(create|pull|copy)"
)
# One for each of these, to see whether a pattern would let any through.
UPDATING_PATHS = (
    *("/update_weights", "/update_weight_version", "/start_weight_update", "/finish_weight_update"),
    *("/update_weights_from_disk", "/update_weights_from_distributed", "/update_weights_from_tensor"),
    *("/v1/load_lora_adapter", "/load_lora_adapter", "/lora-adapters", "/collective_rpc", "/checkpoint/restore"),
    *("/sleep", "/wake_up", "/resume_memory_occupation", "/api/create", "/api/pull", "/api/copy"),
)


def updates_weights(method: str, path: str) -> bool:
    is_named_by_user = path.startswith(paths.TRAJECTORIES + "/")
    return method not in ("GET", "HEAD", "OPTIONS") and not is_named_by_user and _UPDATING.search(path) is not None


class WeightUpdates(Updates):
    """`count` rises as an update begins. One that fails counts too, since it may have changed some weights."""

    def __init__(self) -> None:
        self.count = 0
        self._under_way = 0
        self._ended = asyncio.Event()

    @contextmanager
    def passing(self) -> Iterator[None]:
        self.count += 1
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1
            self._ended.set()

    async def settled(self) -> int:
        while self._under_way:
            self._ended.clear()
            await self._ended.wait()
        return self.count
