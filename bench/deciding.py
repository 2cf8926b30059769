"""`python -m bench.deciding CHECKOUTS MODEL [ROWS]`: what rotation and calibration do, on two public data sets.

CHECKOUTS holds clones of the two repositories named below, whose labels are by people. MODEL runs on the engine.
The calibrated figures are cross-validated, so no row is judged by a fit that has seen it.
"""

import csv
import io
import json
import math
import random
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

import logparity
from tests.support.checkouts import Checkout

_METHODS, _AT_ONCE = {"rotated": {}, "one order": {"orders": 1}}, 10
_INTENTS = ("card_arrival", "change_pin", "exchange_rate", "lost_or_stolen_card", "request_refund")


def banking(folder: str) -> tuple[list[dict], dict]:
    """Five of BANKING77's intents. Casanueva et al., 2020; CC BY 4.0. From PolyAI-LDN/task-specific-datasets."""
    clone = Checkout(Path(folder, "task-specific-datasets"), "57ec275d8078af65b7731c2a98be812d844a6d6b")
    rows = csv.DictReader(io.StringIO(clone.read("banking_data/test.csv"), newline=""))
    kept = [
        {"text": row["text"], "known": row["category"].replace("_", " ")} for row in rows if row["category"] in _INTENTS
    ]
    choices = [intent.replace("_", " ") for intent in _INTENTS]
    return kept, {"question": "What is the bank's customer asking about?", "choices": choices}


def spam(folder: str) -> tuple[list[dict], dict]:
    """The SMS Spam Collection. Almeida and Gómez Hidalgo, 2011; CC BY 4.0. From justmarkham/pycon-2016-tutorial."""
    clone = Checkout(Path(folder, "pycon-2016-tutorial"), "5339710562cc46c4a32a369d63f1e8751a18a54e")
    lines = (line.partition("\t") for line in clone.read("data/sms.tsv").splitlines())
    texts = {text: "spam" if known == "spam" else "personal" for known, _, text in lines}  # some are there twice
    choices = {"spam": "Advertising, a prize or a scam", "personal": "A message between people"}
    return [{"text": text, "known": known} for text, known in texts.items()], {
        "question": "What kind of text message is this?",
        "choices": choices,
    }


def labelled(client: logparity.Client, rows: list[dict], asked: dict) -> dict[str, list[dict]]:
    """A few rows at a time, so that the engine's cache still holds them for the second task."""
    results: dict[str, list[dict]] = {title: [] for title in _METHODS}
    with tempfile.TemporaryDirectory() as folder:
        for start in range(0, len(rows), _AT_ONCE):
            for title, method in _METHODS.items():
                task = Path(folder, "task.yaml")
                task.write_text(json.dumps({"input": "{{ text }}", "answer": "known"} | asked | method))
                results[title] += client.label(rows[start : start + _AT_ONCE], task=task, progress=False)
    return results


def main(folder: str, model: str, count: str = "200") -> None:
    with logparity.Client.load(model) as client:
        for source in (banking, spam):
            rows, asked = source(folder)
            rows = random.Random(0).sample(rows, min(int(count), len(rows)))
            ((_, commonest),) = Counter(row["known"] for row in rows).most_common(1)
            print(f"{source.__name__}, {len(rows)} rows, {model}; the majority is {commonest / len(rows):.1%}")
            for title, results in labelled(client, rows, asked).items():
                mass = statistics.fmean(sum(map(math.exp, result["logprobs"].values())) for result in results)
                flips = statistics.fmean(result["flips"] for result in results)
                print(f"  {title}: mass {mass:.2f}, flips {flips:.1%}")
                report = logparity.calibrate(results)["report"]
                for stage in ("before", "after", "baseline"):
                    figures = (f"{name} {value:.3f}" for name, value in report[stage].items())
                    print(f"    {stage:<9}", *figures, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
