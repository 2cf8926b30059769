import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SMALLEST_SHARED_MEMORY = 99 * 1024  # of the sm_8x cards


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.usefixtures("in_triton")
def test_every_kernel_compiles(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compile_for_gpu.py"), str(capability)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    kernels = json.loads(process.stdout)
    assert len(kernels) == 9
    assert all(kernel["binary"] and kernel["shared"] <= SMALLEST_SHARED_MEMORY for kernel in kernels.values())
    # Tensor cores would round float32 inputs to ten bits.
    assert kernels["sweep_split bf16"]["tensor_cores"]
    assert not kernels["sweep_split fp32"]["tensor_cores"]
