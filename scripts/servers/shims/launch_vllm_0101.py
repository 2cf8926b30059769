"""Start an unmodified vLLM 0.10.1 with every listener on loopback. Its worker processes import this file too."""

import runpy

from cpu_shims import in_process_rendezvous

in_process_rendezvous()

if __name__ == "__main__":
    runpy.run_module("vllm.entrypoints.openai.api_server", run_name="__main__")
