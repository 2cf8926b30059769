"""What the repository keeps of a live run. --record rewrites it."""

import json
import shutil

import pytest

from tests.faults.table import FAULTS
from tests.live import clause_table
from tests.live.cases import CASES, CHOICES
from tests.live.targets import REPLAYED
from tests.live.verifying import verify_case, verify_choices
from tests.support import captures
from tests.support.replaying import BY_ID, LONG_REQUEST
from tests.support.serving import client_for, proxy_in_thread
from tests.support.wire import CHAT

_ONE_CANARY = {"canary_interval": 10**6}  # with the probe, and none among the recorded requests


def test_record(request, target, oracle):
    if not request.config.getoption("--record"):
        pytest.skip("needs --record")
    if not any(fault.server == target.name for fault in FAULTS):
        pytest.skip("this target has no captures")
    upstream = request.getfixturevalue("upstream")
    shutil.rmtree(captures.FOLDER / target.name, ignore_errors=True)
    recorder = captures.Recorder(upstream)
    with client_for(upstream) as server, proxy_in_thread(upstream, transport=recorder, **_ONE_CANARY) as proxy:
        captures.save(target.name, "probe", {"exchanges": recorder.take()})
        for fault in (fault for fault in FAULTS if fault.server == target.name):
            direct = server.post(fault.case.path, json=fault.request(oracle))
            proxy.post(fault.case.path, json=fault.request(oracle))
            as_sent = captures.exchange(fault.case.path, direct.request.content, direct)
            exchanges = {"direct": [as_sent], "proxied": recorder.take()}
            captures.save(target.name, fault.name, exchanges)
        if target.name == "vllm":
            replies = [server.post(CHAT, json=LONG_REQUEST | {"ignore_eos": True} | form) for form in ({}, BY_ID)]
            captures.save(
                "vllm", "long", {"exchanges": [captures.exchange(CHAT, r.request.content, r) for r in replies]}
            )


def test_record_the_suite(request, target, oracle):
    if not (request.config.getoption("--record") and target.name in REPLAYED):
        pytest.skip("needs --record, and a target whose suite is replayed")
    upstream = request.getfixturevalue("upstream")
    recorder, suite = captures.Recorder(upstream), {}
    captures.fix_seeds()
    with proxy_in_thread(upstream, transport=recorder, **target.settings) as proxy:
        captures.save(target.name, "probe", {"exchanges": recorder.take()})
        proxy.event_hooks["request"].append(lambda _: captures.fix_seeds())
        for name in CASES:
            verify_case(target, proxy, oracle, name)
            suite[name] = recorder.take()
        for name in CHOICES:
            verify_choices(target, proxy, oracle, name)
            suite[f"choices: {name}"] = recorder.take()
    captures.save(target.name, "suite", suite)


def test_the_documented_clauses_are_this_targets(request, target, proxy):
    if target.name not in clause_table.COLUMNS:
        pytest.skip("this target has no column")
    cells, path = clause_table.cells_of(proxy.get("/capabilities").json()), clause_table.stored_at(target.name)
    if request.config.getoption("--record"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(cells) + "\n")
    assert cells == json.loads(path.read_text()), "Run with --record, then python -m tests.live.clause_table"
