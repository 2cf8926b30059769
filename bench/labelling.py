"""`python -m bench.labelling [ROWS ...]`: the CPU time and memory of `logparity choose` on Parquet.

The backend answers at once, from this process. A row has 60 words and four options of its own, and each file is one row
group. A task file makes the prompt, and the output is Parquet with accuracy counted.
"""

import asyncio
import os
import random
import sys
import tempfile
import threading
from pathlib import Path

import orjson
import pyarrow
import pyarrow.parquet
from aiohttp import web

from bench.memory import peak_of
from tests.support.serving import free_port

_TASK = """
prompt: "Question: {{ question }}\\nAnswer:"
options_from: choices
separator: " "
answer_index: answer
"""
_TOKEN = {"id": 7042, "token": " Paris", "bytes": list(b" Paris"), "logprob": -0.756}
_SCORES = {"probability": 0.25, "logprob": -1.512, "healed_logprob": 0.0, "greedy": False, "tokens": [_TOKEN] * 2}
_SCORES |= {"counted_logprob": -1.512, "uncounted": 0.0}


async def _answer(request: web.Request) -> web.Response:
    if not (options := orjson.loads(await request.read()).get("options")):
        return web.json_response({"error": {"param": "options"}}, status=400)  # by which a client knows a proxy
    listed = [{"index": index, "text": text, **_SCORES} for index, text in enumerate(options)]
    return web.Response(body=orjson.dumps({"model": "instant", "best": 0, "healed": "", "options": listed}))


def _serve(port: int) -> None:
    app = web.Application()
    app.router.add_post("/v1/choices", _answer)
    loop = asyncio.new_event_loop()
    web.run_app(app, host="127.0.0.1", port=port, handle_signals=False, access_log=None, print=None, loop=loop)


def _write_rows(path: Path, rows: int) -> None:
    chance = random.Random(0)
    words = ["".join(chance.choices("abcdefghijklmnop", k=5)) for _ in range(5000)]
    columns = {
        "id": range(rows),
        "question": [" ".join(chance.choices(words, k=60)) for _ in range(rows)],
        "choices": [chance.sample(words, 4) for _ in range(rows)],
        "answer": [row % 4 for row in range(rows)],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), path, row_group_size=rows)


def _childrens_seconds() -> float:
    return os.times().children_user + os.times().children_system


def main() -> None:
    port = free_port()
    threading.Thread(target=_serve, args=(port,), daemon=True).start()
    for rows in map(int, sys.argv[1:] or (100_000, 1_000_000)):
        with tempfile.TemporaryDirectory() as folder:
            source, task, target = (Path(folder, name) for name in ("rows.parquet", "task.yaml", "out.parquet"))
            _write_rows(source, rows)
            task.write_text(_TASK)
            command = [sys.executable, "-m", "logparity", "choose", "--url", f"http://127.0.0.1:{port}"]
            before = _childrens_seconds()
            peak, seconds = peak_of([*command, "--task", task, "--input", source, "--output", target])
            each = 1000 * (_childrens_seconds() - before) / rows
            assert pyarrow.parquet.read_metadata(target).num_rows == rows
            print(f"{rows:>9,} rows: {each:.2f} ms of CPU each, {seconds:.1f} s in all, a peak of {peak:.0f} MB")


if __name__ == "__main__":
    main()
