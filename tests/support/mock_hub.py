"""A Hugging Face hub with one repository, for its faults."""

import asyncio
import hashlib
from contextlib import contextmanager

from huggingface_hub import constants
from starlette.requests import Request
from starlette.responses import Response

from tests.support.serving import in_thread

REPOSITORY = "someone/model"


class MockHub:
    """A mirror gives a plain 404 for whatever it lacks. `fault(method, name)` may give a status, or "hang"."""

    def __init__(self, files, *, is_mirror=False, token=None):
        self.files, self.is_mirror, self.token = files, is_mirror, token
        self.commit = "1" * 40
        self.fault = lambda method, name: None
        self.received, self.revisions = [], set()

    def downloaded(self):
        return [name for method, name in self.received if method == "GET"]

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        repository, found, rest = scope["path"][1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        if found:
            self.received.append((request.method, name))
            self.revisions.add(revision)
        while (fault := self.fault(request.method, name)) == "hang":  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        response = Response(status_code=fault) if fault else self._respond(request, repository, name)
        await response(scope, receive, send)

    def _respond(self, request, repository, name):
        commit = {"x-repo-commit": self.commit}
        if self.is_mirror and (repository != REPOSITORY or name not in self.files):
            return Response(status_code=404)
        if repository != REPOSITORY:
            return Response(status_code=401, headers={"x-error-code": "RepoNotFound"})
        if self.token and request.headers.get("authorization") != f"Bearer {self.token}":
            return Response(status_code=401, headers={"x-error-code": "GatedRepo"})
        if name not in self.files:
            return Response(status_code=404, headers=commit | {"x-error-code": "EntryNotFound"})
        return Response(self.files[name], headers=commit | {"etag": hashlib.sha1(self.files[name]).hexdigest()})


def point_client_at(url, cache, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "hf_nobody")  # so that no real one is sent


@contextmanager
def as_the_hub(hub, cache, monkeypatch):
    with in_thread(hub) as url:
        point_client_at(url, cache, monkeypatch)
        try:
            yield hub
        finally:
            hub.fault = lambda method, name: None
