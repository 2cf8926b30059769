"""Starts the replaying upstream on one core, and a gateway before it on another."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.replaying import LONG_REQUEST
from tests.support.serving import ROOT, SERVERS, free_port, in_process, serve_command

GATEWAY_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]
KEY = f"sk-{secrets.token_hex(32)}"  # LiteLLM needs one, so every gateway is sent it
_NO_LOOKUPS = dict.fromkeys(
    [
        "LITELLM_LOCAL_MODEL_COST_MAP",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS",
        "LITELLM_LOCAL_AUTOROUTER_PRESETS",
        "LITELLM_LOCAL_BLOG_POSTS",
        "LITELLM_LOCAL_POLICY_TEMPLATES",
    ],
    "True",
)
_NGINX = """daemon off; pid {folder}/pid; error_log stderr; worker_processes 1; events {{ worker_connections 4096; }}
http {{
  access_log off; client_body_temp_path {folder}; proxy_temp_path {folder};
  fastcgi_temp_path {folder}; uwsgi_temp_path {folder}; scgi_temp_path {folder};
  upstream replaying {{ server {address}; keepalive 128; }}
  server {{
    listen 127.0.0.1:{port};
    proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
    location / {{ proxy_pass http://replaying; }}
  }}
}}"""


def on_core(core: int, *command: object) -> list[str]:
    return ["taskset", "-c", *map(str, (core, *command))]


def cpu_seconds(pid: int) -> float:
    """Of a process and its children."""
    children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, check=False).stdout.split()
    own = sum(int(thread.read_text().split()[0]) for thread in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    return own + sum(cpu_seconds(int(child)) for child in children)


def export(commit: str, folder: str) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


@contextmanager
def upstream(pause: float = 0, source: str | None = None) -> Iterator[str]:
    """`source` is a folder with another commit of logparity, whose probes are then answered too."""
    probes = [] if source is None else [Path(source, "tests/captures/vllm/probe.json")]
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = on_core(LOAD_CORE, sys.executable, "-m", "tests.support.replaying", port, pause, *probes)
    with in_process(command, f"{url}/health", cwd=ROOT):
        yield url


@contextmanager
def gateway(name: str, behind: str, source: str | None = None, *flags: object) -> Iterator[tuple[str, int]]:
    """Yields its URL and process id. logparity runs with its defaults, the access log and metrics included.

    `source` is a folder with another commit of logparity, to run in place of this checkout.
    """
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as folder, Path(tempfile.gettempdir(), f"logparity-{name}.log").open("w") as log:
        command, ready = _launch(name, port, behind, Path(folder))
        environment = os.environ | _NO_LOOKUPS | {"DO_NOT_TRACK": "1", "LITELLM_MASTER_KEY": KEY}
        if source is not None:
            environment["PYTHONPATH"] = os.pathsep.join(map(str, Path(source).iterdir()))
        options = {"env": environment, "stdout": log, "stderr": log, "cwd": folder, "seconds": 180}
        with in_process(on_core(GATEWAY_CORE, *command, *flags), url + ready, **options) as process:
            yield url, process.pid


def _launch(name: str, port: int, behind: str, folder: Path) -> tuple[list[object], str]:
    config = folder / "config"
    if name == "logparity":
        return serve_command(port, "--upstream", behind), "/readyz"
    if name == "nginx":
        config.write_text(_NGINX.format(folder=folder, port=port, address=behind.removeprefix("http://")))
        return ["nginx", "-c", config], "/health"
    subprocess.run([ROOT / "scripts/servers/serve", name, "--install"], check=True)
    address = ["--host", "127.0.0.1", "--port", port]
    if name == "litellm":
        model = LONG_REQUEST["model"]
        route = {"model": f"openai/{model}", "api_base": f"{behind}/v1", "api_key": "none"}
        config.write_text(json.dumps({"model_list": [{"model_name": model, "litellm_params": route}]}))
        return [
            SERVERS / "litellm/bin/litellm",
            "--config",
            config,
            "--telemetry",
            "False",
            *address,
        ], "/health/liveliness"
    router = [SERVERS / "sglang-router/bin/python", "-m", "sglang_router.launch_router", "--worker-urls", behind]
    quiet = ["--log-level", "warn", "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    return [*router, "--policy", "round_robin", *quiet, *address], "/readiness"
