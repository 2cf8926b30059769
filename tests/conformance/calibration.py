"""`scripts/check-calibration`. It fails on a false alarm, on too many undecided cases, or on a wrong match."""

import argparse
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from itertools import product
from pathlib import Path

from tests.conformance.live import describe, llamacpp, report_on, with_verdict
from tests.live.targets import TARGETS
from tests.support.oracle import SMOL
from tests.support.serving import ROOT, SERVERS, proxy_in_process
from tests.zoo.servers import MODELS, Setup, model_folder

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
THINKING, MOST_UNDECIDED = ("vllm", "sglang", "llamacpp"), 3


def engine(dtype, model=SMOL):
    return proxy_in_process("--model", model, "--dtype", dtype)


# By name: the server, the reference, and the right verdict.
PAIRS = {
    "f32": (lambda: llamacpp("F32"), SMOL, "same"),
    "q8": (lambda: llamacpp("Q8_0"), SMOL, "reduced"),
    "q4": (lambda: llamacpp("Q4_0"), SMOL, "reduced"),
    "f16-cache": (TARGETS["ollama"].upstream, SMOL, "same"),
    "f16": (lambda: engine("float16"), SMOL, "reduced"),
    "bf16": (lambda: engine("bfloat16"), SMOL, "reduced"),
    "135m-as-360m": (lambda: llamacpp("F32"), LARGER, "different"),
    "360m-as-135m": (lambda: engine("float32", LARGER), SMOL, "different"),
}


@contextmanager
def zoo(server, model, *flags):
    """Yields the URLs of the bare server, if there is one, and of the proxy."""
    setup = Setup(server, model)
    with setup.upstream(*flags) as bare:
        upstream = ("--upstream", bare) if bare else ()
        with proxy_in_process("--no-access-log", *upstream, *setup.options, seconds=60) as proxy:
            yield bare, proxy


@contextmanager
def zoo_in_four_bits(model):
    """llama.cpp then rounds activations too, so values depend on how many tokens it reads at once."""
    with tempfile.TemporaryDirectory() as folder:
        quantized = Path(folder, "model.gguf")
        command = [SERVERS / "llamacpp/bin/llama-quantize", model_folder(model) / "model.gguf", quantized, "Q4_0"]
        subprocess.run([ROOT / "scripts/servers/serve", "llamacpp", "--install"], check=True)
        subprocess.run(command, check=True, capture_output=True)
        with zoo("llamacpp", model, "-m", quantized) as urls:
            yield urls


ARITHMETICS = {
    "engine": lambda model: zoo("engine", model),
    "llamacpp": lambda model: zoo("llamacpp", model),
    "llamacpp-q4": zoo_in_four_bits,
    "vllm-bfloat16": lambda model: zoo("vllm", model, "--dtype", "bfloat16"),
}


def false_alarms(names, seeds):
    """Whatever is called wrong behind the proxy is a false alarm, or a fault of ours."""
    for name, model in product(names, MODELS):
        with ARITHMETICS[name](model) as (_, url):
            for seed in seeds:
                report, place = report_on(url, "--seed", seed), f"{model} on {name}, seed {seed}"
                print(f"{place}: {summary(report)}", flush=True)
                for case in with_verdict(report, "wrong", "error").values():
                    yield f"{place}: {describe(case)}"


def undecided(servers):
    for server in servers:
        with zoo(server, "thinker") as urls:
            for place, url in zip((f"{server} alone", f"{server} behind the proxy"), urls, strict=True):
                report = report_on(url)
                print(f"{place}: {summary(report)}")
                for case in with_verdict(report, "wrong", "refused", "inconclusive", "error").values():
                    print(f"  {case['verdict']}, {describe(case)}", flush=True)
                if len(with_verdict(report, "inconclusive")) > MOST_UNDECIDED:
                    yield f"{place}: more than {MOST_UNDECIDED} cases are inconclusive"


def summary(report):
    (server,), passed = report["servers"], len(with_verdict(report, "pass"))
    noise = ", ".join(f"{name} {size:.2g}" for name, size in (server["noise"] or {}).items() if size is not None)
    load = f"{server['requests']} requests for {server['max_generated_tokens']} tokens"
    return f"{noise}; {load}; {passed} pass; inconclusive: {' '.join(with_verdict(report, 'inconclusive'))}"


def wrong_verdicts(names):
    for name in names:
        server, reference, right = PAIRS[name]
        with server() as url:
            found = report_on(url, "--only", "V1.reference", "--reference", reference)["servers"][0]["reference"]
        print(f"{name}: {found}")
        if not found or found["verdict"] != right:
            yield f"{name} was not judged {right}"


def main():
    parser = argparse.ArgumentParser(prog="scripts/check-calibration", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    alarms = commands.add_parser("alarms", help="check the zoo's models behind the proxy, once for each seed")
    alarms.add_argument("--on", choices=ARITHMETICS, action="append")
    alarms.add_argument("--seeds", type=int, nargs="+", default=range(13))
    thinking = commands.add_parser("thinking", help="count the cases that a thinking model leaves undecided")
    thinking.add_argument("--on", choices=THINKING, action="append")
    commands.add_parser("reference", help="judge known pairs").add_argument("--pair", choices=PAIRS, action="append")
    options = parser.parse_args()
    if options.command == "alarms":
        problems = false_alarms(options.on or ARITHMETICS, options.seeds)
    elif options.command == "thinking":
        problems = undecided(options.on or THINKING)
    else:
        problems = wrong_verdicts(options.pair or PAIRS)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
