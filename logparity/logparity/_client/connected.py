"""What both clients are made of: one connection, which closes when nobody holds the client any more."""

import os
import weakref
from typing import Any, Self

from logparity._errors import LogparityError
from logparity._requests.address import Address
from logparity._requests.bridges import ROOT
from logparity._requests.connection import Connection


class Connected:
    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        model: str | None = None,
        timeout: float | None = 600,
        **settings: Any,
    ) -> None:
        """`url` is a running `logparity serve`, or a bare server, whose repairs then run in this process.

        - `url`, `api_key`: by default `LOGPARITY_URL` and `LOGPARITY_API_KEY`; or else `http://127.0.0.1:8080`
        - `model`: by default the server's first
        - `timeout`: in seconds, for each request
        - `settings`: for a bare server, options of `logparity serve`, such as `tokenizer` or `scorer="local"`
        """
        self._connect(Address.of_server(url, api_key, model, timeout, _checked(settings)))

    @classmethod
    def _on_engine(cls, model: str | os.PathLike[str], settings: dict[str, Any]) -> Self:
        client = cls.__new__(cls)
        client._connect(Address(name=os.fspath(model), is_url=False, timeout=None, settings=_checked(settings)))
        return client

    def _connect(self, address: Address) -> None:
        self._own = Connection(address)
        weakref.finalize(self, self._own.close_soon).atexit = False

    def _connection(self) -> Connection:
        if self._own.process != os.getpid():  # after a fork
            if not self._own.address.is_url:
                raise LogparityError("The engine does not survive a fork. Start processes with `spawn`.")
            self._connect(self._own.address)
        return self._own

    def _for_openai(self, http_client: object) -> dict[str, Any]:
        return {"base_url": f"{ROOT}/v1", "api_key": "none", "http_client": http_client}

    def __getstate__(self) -> Address:
        return self._own.address

    def __setstate__(self, address: Address) -> None:
        self._connect(address)

    def __repr__(self) -> str:
        address = self._own.address
        return f"{type(self).__name__}{'' if address.is_url else '.load'}({address.name!r})"


def _checked(settings: dict[str, Any]) -> dict[str, Any]:
    if given := {name: value for name, value in settings.items() if value is not None}:
        from logparity._server.in_process import check_settings  # slow to import, and a proxy's client needs none

        check_settings(given)
    return given
