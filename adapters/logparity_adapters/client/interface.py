"""What `Upstream` needs of a transport. It is this small because every request passes through it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping


class Unsent(Exception):
    """No byte of the request left, so sending it again is safe."""


class Broken(Exception):
    """The exchange failed after the server may have seen the request."""


class Response(ABC):
    status: int

    @abstractmethod
    async def receive(self) -> bytes:
        """The next part of the body; empty at its proper end."""

    @property
    @abstractmethod
    def exhausted(self) -> bool:
        """Whether it is already known that `receive` has nothing more."""

    @abstractmethod
    def close(self) -> None:
        """Before the end, this tells the server that its client has left."""


class Transport(ABC):
    @abstractmethod
    async def send(self, path: str, headers: Mapping[str, str], body: bytes | None) -> Response:
        """POST a body, or GET without one."""

    async def aclose(self) -> None:  # noqa: B027
        pass
