"""Labels a Parquet folder on a local Ray with two workers: `on_ray.py URL TASK INPUT OUTPUT`."""

import os
import sys
import tempfile
from pathlib import Path

with tempfile.TemporaryDirectory() as home:
    # Without this file Ray asks the clouds' metadata addresses where it runs, even with its statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    # The second variable keeps every listener on loopback.
    os.environ |= {"HOME": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    import ray

    import logparity.ray

    url, task, source, target = sys.argv[1:]
    ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=2**27, _temp_dir=home)
    try:
        rows = ray.data.read_parquet(source)
        logparity.ray.choose(rows, task, url=url, workers=2, batch_size=16).write_parquet(target)
    finally:
        ray.shutdown()
