"""Writes the table of clause by backend into the docs, from what each backend's profile gave in its live run."""

import json
import re

from tests.support.captures import FOLDER
from tests.support.serving import ROOT

PAGE = ROOT / "docs/backends.md"
COLUMNS = {
    "vllm": "vLLM",
    "vllm-processed": "vLLM, processed",
    "sglang": "SGLang 1.0.1",
    "sglang-0.3.0": "SGLang 0.3.0",
    "llamacpp": "llama.cpp",
    "ollama": "Ollama",
    "tgi-3.3.7": "TGI 3.3.7",
    "engine": "Engine",
}
_TABLE = re.compile(r"(?<=<!-- clause-table -->\n).*?(?=<!-- /clause-table -->)", re.DOTALL)
_COSTS = {
    "1 more call": "+1",
    "up to 1 call for each token": "+1/token",
    "1 call for each changed pick": "+1/change",
    "1 call for each branch of the options": "1/branch",
}


def cells_of(capabilities):
    return {
        clause: found["status"] + (f" {_COSTS[found['cost']]}" if found["cost"] else "") + "\\*" * bool(found["limit"])
        for clause, found in capabilities["models"][0]["clauses"].items()
    }


def stored_at(name):
    return FOLDER / "clauses" / f"{name}.json"


def page_with_table():
    columns = [json.loads(stored_at(name).read_text()) for name in COLUMNS]
    rows = {}
    for clause in columns[0]:
        rows.setdefault(tuple(column[clause] for column in columns), []).append(clause)
    lines = [("Clause", *COLUMNS.values()), ["---"] * (len(COLUMNS) + 1)]
    lines += [(" ".join(clauses), *cells) for cells, clauses in rows.items()]
    return _TABLE.sub(lambda _: "".join(f"| {' | '.join(line)} |\n" for line in lines), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page_with_table())
