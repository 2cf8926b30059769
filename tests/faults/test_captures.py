"""Real servers' faults, replayed: the server's own reply breaks a clause, and the proxy's breaks none."""

from contextlib import ExitStack

import pytest

from logparity_adapters.sglang.replies import input_entries
from tests.faults.table import FAULTS
from tests.live import clause_table
from tests.live.targets import TARGETS
from tests.support import captures
from tests.support.judge import violations
from tests.support.serving import in_thread, proxy_in_thread
from tests.support.simulated_sglang import SimulatedSglang
from tests.support.wire import LEGACY, events

each_fault = pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: f"{fault.server}-{fault.name}")


@pytest.fixture(scope="module")
def replay():
    with ExitStack() as stack:
        proxies = {}

        def proxy_for(fault):
            if fault.server not in proxies:
                replayer = captures.Replayer(captures.load(fault.server, "probe")["exchanges"])
                proxy = stack.enter_context(proxy_in_thread("http://upstream.invalid", transport=replayer))
                proxies[fault.server] = proxy, replayer
            proxy, replayer = proxies[fault.server]
            replayer.exchanges += captures.load(fault.server, fault.name)["proxied"]
            return proxy

        yield proxy_for


@each_fault
def test_the_server_has_the_fault(oracle, fault):
    (direct,) = captures.load(fault.server, fault.name)["direct"]
    assert direct["request"]["body"] == fault.request(oracle)
    response = captures.response_of(direct)
    if fault.clause == "F4" and fault.stream:
        assert (response.status_code, "error" in events(response.text)[0]) == (200, True)
    elif fault.clause == "F4":
        assert response.status_code != 200
        assert set(response.json()) != {"error"}
    elif fault.clause == "F1":
        assert response.status_code == 400
    else:
        assert fault.clause in violations(oracle, fault.request(oracle), response.text, TARGETS[fault.server].tolerance)


@each_fault
def test_the_proxy_mends_or_refuses_it(oracle, replay, fault):
    response = replay(fault).post(fault.case.path, json=fault.request(oracle))
    if fault.outcome == "right":
        assert response.status_code == 200, response.text
        assert violations(oracle, fault.request(oracle), response.text, TARGETS[fault.server].tolerance) == {}
    else:
        assert response.status_code == 400, response.text
        assert response.json()["error"].keys() - {"clause", "remedy"} == {"message", "type", "param", "code"}
        assert response.json()["error"]["code"] == fault.outcome


def test_values_that_top_p_renormalised_are_mended(oracle):
    """No launcher runs a release with this fault. Its real reply goes in; probes and scores are simulated."""
    (direct,) = captures.load("sglang-releases", "top-p")["0.4.6.post5"]
    distorted = captures.response_of(direct).json()
    assert [row[0] for row in distorted["meta_info"]["output_token_logprobs"]] == [0, 0]
    request = {"prompt": "The capital of France is", "temperature": 1, "top_p": 0.1, "max_tokens": 2, "logprobs": 3}
    server = SimulatedSglang(oracle, shows_top_p=True)
    with in_thread(server) as url, proxy_in_thread(url) as proxy:
        server.override = lambda call: distorted if call.body.get("sampling_params", {}).get("max_new_tokens") else None
        response = proxy.post(LEGACY, json=request)
    assert response.headers["x-logparity-repairs"] == "rebuild, rescore"
    assert violations(oracle, request, response.text) == {}


@pytest.mark.parametrize(("release", "first"), [("0.3.0", 4), ("0.4.6.post5", 3), ("1.0.1", 3)])
def test_the_first_input_entry_moves_and_the_values_do_not(oracle, release, first):
    (direct,) = captures.load("sglang-releases", "first-input-entry")[release]
    asked, meta = direct["request"]["body"], captures.response_of(direct).json()["meta_info"]
    ids = asked.get("input_ids") or oracle.encode(asked["text"])
    assert (asked["logprob_start_len"], [row[1] for row in meta["input_token_logprobs"]]) == (3, ids[first:])
    truth = [float(row[token]) for row, token in zip(oracle.logprobs(ids)[3:-1], ids[4:], strict=True)]
    assert [entry.logprob for entry in input_entries(meta, ids[4:], 0, len(oracle.pieces))] == pytest.approx(
        truth, abs=1e-3
    )


def test_the_table_of_clauses_is_current():
    assert clause_table.PAGE.read_text() == clause_table.page_with_table(), "Run python -m tests.live.clause_table"
