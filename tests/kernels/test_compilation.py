import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SMALLEST_SHARED_MEMORY = 99 * 1024  # of the sm_8x cards


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.usefixtures("in_triton")
def test_every_kernel_compiles_without_spills(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_for_gpu.py"), str(capability)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    kernels = json.loads(process.stdout)
    assert len(kernels) == 42
    spilling = {name for name, kernel in kernels.items() if kernel["spilled"]}
    assert spilling <= {"attention of width 256, torch.float32"}  # twice the width of an 8B model's heads
    assert [name for name, kernel in kernels.items() if kernel["shared"] > SMALLEST_SHARED_MEMORY] == []
    for name, kernel in kernels.items():
        assert kernel["tensor_cores"] == name.startswith(("product", "head", "attention")), name
