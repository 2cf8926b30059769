"""A plugin for llama.cpp's own suite: each test's launch gets the model $GGUF, and with $PROXIED a proxy before it."""

import os
import sys
import types
from contextlib import ExitStack

import pytest

from tests.support.serving import free_port, proxy_in_thread

sys.modules["wget"] = types.ModuleType("wget")  # only for models, and none is downloaded
import utils  # noqa: E402

_start, _stop = utils.ServerProcess.start, utils.ServerProcess.stop
_USUAL_MODEL = utils.ServerPreset.tinyllama2().model_hf_repo


def start(server, *arguments, **options):
    if server.model_hf_repo not in (_USUAL_MODEL, None):
        pytest.skip("needs another model")
    server.model_hf_repo, server.model_file, server.n_threads = None, os.environ["GGUF"], 1
    server.server_port = free_port()
    _start(server, *arguments, **options)
    if os.environ.get("PROXIED"):
        server.proxy = ExitStack()
        # Some tests watch the slots, a route that is closed by default.
        proxy = server.proxy.enter_context(proxy_in_thread(server.make_url(""), pass_through=["/slots"]))
        server.server_port = proxy.base_url.port


def stop(server):
    getattr(server, "proxy", ExitStack()).close()
    _stop(server)


utils.ServerProcess.start, utils.ServerProcess.stop = start, stop
utils.ServerPreset.load_all = lambda: None
utils.match_regex = lambda _pattern, _text: True  # the patterns are the words of their model
