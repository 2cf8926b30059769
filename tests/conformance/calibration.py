"""`scripts/check-calibration`. It fails on a false alarm, or on a wrong verdict against a reference."""

import argparse
import sys

from tests.conformance.live import describe, llamacpp, report_on, with_verdict
from tests.live.targets import TARGETS
from tests.support.oracle import SMOL
from tests.support.serving import proxy_in_process

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"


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


def false_alarms(dtypes, seeds):
    for dtype in dtypes:
        with engine(dtype) as url:
            for seed in seeds:
                report = report_on(url, "--seed", seed)
                tolerance, undecided = report["servers"][0]["noise"]["tolerance"], with_verdict(report, "inconclusive")
                passed = len(with_verdict(report, "pass"))
                print(f"{dtype} seed {seed}: tolerance {tolerance:.2g}, {passed} pass; inconclusive:", *undecided)
                for case in with_verdict(report, "wrong", "error").values():
                    yield f"{dtype} seed {seed}: {describe(case)}"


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
    alarms = commands.add_parser("alarms", help="run the checker on the engine, once for each seed")
    alarms.add_argument("--dtype", choices=["float32", "bfloat16"], action="append")
    alarms.add_argument("--seeds", type=int, nargs="+", default=range(20))
    commands.add_parser("reference", help="judge known pairs").add_argument("--pair", choices=PAIRS, action="append")
    options = parser.parse_args()
    if options.command == "alarms":
        problems = false_alarms(options.dtype or ["float32", "bfloat16"], options.seeds)
    else:
        problems = wrong_verdicts(options.pair or PAIRS)
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
