"""A plugin for vLLM's own suite: each server that a test would launch is the one at $SERVER_URL."""

import os
import sys
import types

import openai
import pytest
import vllm  # noqa: F401  (before pytest puts the archive's own copy, which is not built, on the path)

_URL = os.environ["SERVER_URL"]


class RunningServer:
    DUMMY_API_KEY = "none"

    def __init__(self, *_arguments, **_options):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_error):
        pass

    def url_for(self, *parts):
        return "/".join((_URL, *parts))

    def get_async_client(self, **options):
        return openai.AsyncOpenAI(base_url=self.url_for("v1"), api_key="none", max_retries=0, **options)


utils = sys.modules["tests.utils"] = types.ModuleType("tests.utils")
utils.RemoteOpenAIServer, utils.ROCM_EXTRA_ARGS = RunningServer, []
utils.requires_fp8 = pytest.mark.skip(reason="needs a GPU")
utils.multi_gpu_only = lambda **_options: utils.requires_fp8


def pytest_collection_modifyitems(items):
    """The others test vLLM's classes."""
    items[:] = [item for item in items if any("server" in name for name in item.fixturenames)]


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    """These would download adapters. Their names are further names of the one model."""
    if not fixturedef.argname.endswith("_lora_files"):
        return None
    fixturedef.cached_result = ("unused", fixturedef.cache_key(request), None)
    return "unused"
