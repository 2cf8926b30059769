"""Rewrites a server's captures. Runs only with --record."""

import shutil

import pytest

from tests.faults.table import FAULTS
from tests.support import captures
from tests.support.serving import client_for, proxy_in_thread


def test_record(request, target, oracle):
    if not request.config.getoption("--record"):
        pytest.skip("needs --record")
    upstream = request.getfixturevalue("upstream")
    assert upstream, "only a server can be recorded"
    shutil.rmtree(captures.FOLDER / target.name, ignore_errors=True)
    recorder = captures.Recorder(upstream)
    with client_for(upstream) as server, proxy_in_thread(upstream, transport=recorder) as proxy:
        captures.save(target.name, "probe", {"exchanges": recorder.take()})
        for fault in (fault for fault in FAULTS if fault.server == target.name):
            direct = server.post(fault.case.path, json=fault.request(oracle))
            proxy.post(fault.case.path, json=fault.request(oracle))
            as_sent = captures.exchange(fault.case.path, direct.request.content, direct)
            exchanges = {"direct": [as_sent], "proxied": recorder.take()}
            captures.save(target.name, fault.name, exchanges)
