"""Under each flag of the backends' pages, replies are right or refused, and the server lives."""

import shlex
import subprocess
from string import Template

import pytest
import torch

from tests.launches import battery
from tests.launches.flags import LAUNCHES
from tests.support.serving import client_for, free_port, proxy_in_process, serve_command
from tests.support.wire import LEGACY
from tests.zoo.servers import Setup, model_folder

EVERY_LAUNCH = [
    pytest.param(server, launch, id=name, marks=pytest.mark.server(server))
    for server, launches in LAUNCHES.items()
    for name, launch in launches.items()
]


@pytest.mark.parametrize(("server", "launch"), EVERY_LAUNCH)
def test_a_launch(server, launch, folder):
    def filled(text):
        return Template(text).substitute(F=folder, M=model_folder(launch.base))

    if launch.needs_avx512 and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("the server needs AVX-512 for these flags")
    setup = Setup(server, launch.base)
    oracle = setup.oracle()
    for change in launch.changes:
        change(oracle)
    variables = {name: filled(value) for name, value in launch.variables.items()}
    with setup.upstream(*map(filled, shlex.split(launch.flags)), **variables) as upstream:
        if launch.error:
            command = map(str, serve_command(free_port(), "--upstream", upstream))
            ended = subprocess.run(list(command), capture_output=True, text=True, timeout=60, check=False)
            assert ended.returncode != 0
            assert launch.error in ended.stderr
            return
        if launch.lacks_tokenizer:
            with proxy_in_process("--upstream", upstream) as url, client_for(url) as proxy:
                refusal = proxy.post(LEGACY, json={"prompt": "Hello", "logprobs": 1})
            assert (refusal.status_code, "--skip-tokenizer-init" in refusal.text) == (503, True)
            return
        with battery.bench_for(setup, upstream + launch.prefix, oracle, habits=launch.habits) as bench:
            wrong, refused = battery.run(bench, tolerance=launch.tolerance, model=launch.model, seeded=launch.seeded)
    if not launch.has_truth:
        wrong = {name: found for name, found in wrong.items() if found.keys() - {"V1", "V2"}}
    assert (wrong, refused) == ({}, launch.refused)
