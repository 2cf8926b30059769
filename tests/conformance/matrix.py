"""`scripts/check-matrix`. It fails if a known fault goes unnoticed, or if anything is wrong behind the proxy."""

import argparse
import re
import sys
import time
from collections import Counter

from tests.conformance.live import describe, report_on, with_verdict
from tests.live.targets import TARGETS
from tests.support.serving import ROOT, proxy_in_process

# By live target: its name in the table, and the cases that its known faults must fail.
SERVERS = {
    "vllm": ("vLLM 0.32.0", {"V2.displaced", "V2.order", "T1.fragments"}),
    "vllm-processed": ("vLLM 0.32.0, `processed_logprobs`", {"V1.temperature", "V1.top-p", "V1.bias"}),
    "sglang-plain": ("SGLang 1.0.1", {"V1.temperature", "V5.fragments"}),
    "sglang-0.5.20": ("SGLang 0.5.20", {"V2.positions-stream"}),
    "sglang-0.3.0": ("SGLang 0.3.0", {"V2.positions"}),
    "llamacpp": ("llama.cpp b9222", {"L3.echo"}),
    "ollama": ("Ollama 0.24.0", {"B1.force"}),
    "llama-cpp-python": ("llama-cpp-python 0.3.16", {"T1.fragments", "L3.echo"}),
    "mlx-lm": ("mlx-lm 0.32.2", {"C1.shape"}),
    "tgi-3.3.7": ("TGI 3.3.7 (simulator)", {"V1.top-p"}),
}
# What a failed clause of OpenAI's means to a caller. Related clauses share their words.
_FAULTS = {
    "values that sampling settings change": ("V1",),
    "wrong alternatives": ("V2",),
    "streams that differ from whole replies": ("V5",),
    "entries apart from their text": ("V8",),
    "misspelled or merged tokens": ("T1", "T2"),
    "entries that do not match the text": ("C2",),
    "misshapen logprobs": ("C1", "L1"),
    "several choices": ("C4",),
    "`echo`": ("L3",),
    "forms of prompt": ("L4",),
    "`text_offset`": ("L5",),
    "Responses": ("R1", "R2", "R3", "R4"),
    "`logit_bias`": ("B1", "B2"),
    "errors of the wrong shape or status": ("F4",),
}
_HEADER = [
    "| Server | Against OpenAI's spec | Unlike OpenAI's API | Cases alone | Cases behind the proxy |",
    "|---|---|---|---|---|",
]
_TABLE = re.compile(r"(?<=<!-- check-matrix -->\n).*?(?=<!-- /check-matrix -->)", re.DOTALL)
# By verdict, or for a wrong case by its basis.
_WORDS = {
    "pass": "pass",
    "spec": "against the spec",
    "observed": "unlike OpenAI",
    "choice": "differs by design",
    "refused": "refused",
    "inconclusive": "inconclusive",
    "error": "blocked",
}


def in_words(report, basis):
    wrong = (case for case in with_verdict(report, "wrong").values() if case["basis"] == basis)
    clauses = {"L3" if case["id"] == "V1.echo" else case["clause"] for case in wrong}  # no setting is at fault there
    assert clauses <= {clause for listed in _FAULTS.values() for clause in listed}
    words = "; ".join(fault for fault, listed in _FAULTS.items() if clauses.intersection(listed)) or "nothing"
    return words[0].upper() + words[1:]


def tally(report):
    counts = Counter(case["basis"] if case["verdict"] == "wrong" else case["verdict"] for case in report["cases"])
    return ", ".join(f"{counts[kind]} {word}" for kind, word in _WORDS.items() if counts[kind])


def with_row(page, row):
    """The checker's page with one server's row replaced or added."""
    rows = {line.split(" | ")[0][2:]: line for line in _TABLE.search(page)[0].splitlines()}
    rows[row[0]] = f"| {' | '.join(row)} |"
    lines = [*_HEADER, *(rows[title] for title, _ in SERVERS.values() if title in rows)]
    return _TABLE.sub(lambda _: "\n".join(lines) + "\n", page)


def measure(name):
    """The server's row, and what is amiss."""
    target, (title, faults) = TARGETS[name], SERVERS[name]
    with target.upstream() as url:
        started = time.monotonic()
        alone = report_on(url)
        print(f"{name} alone took {time.monotonic() - started:.0f} s")
        with proxy_in_process("--upstream", url, *target.options) as proxy:
            behind = report_on(proxy)
    for place, report in (("alone", alone), ("behind the proxy", behind)):
        for case in with_verdict(report, "wrong", "refused", "inconclusive", "error").values():
            print(f"  {place}, {case['verdict']}, {describe(case)}")
    problems = [f"{name}: {fault} was not found" for fault in sorted(faults - with_verdict(alone, "wrong").keys())]
    problems += [f"{name} behind the proxy: {describe(c)}" for c in with_verdict(behind, "wrong", "error").values()]
    return [title, in_words(alone, "spec"), in_words(alone, "observed"), tally(alone), tally(behind)], problems


def main():
    parser = argparse.ArgumentParser(prog="scripts/check-matrix", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(SERVERS))
    names = parser.parse_args().names or list(SERVERS)
    if unknown := set(names) - SERVERS.keys():
        parser.error(f"no server is called {unknown.pop()}; use {', '.join(SERVERS)}")
    page, problems = ROOT / "docs/checker.md", []
    for name in names:
        row, found = measure(name)
        page.write_text(with_row(page.read_text(), row))
        problems += found
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
