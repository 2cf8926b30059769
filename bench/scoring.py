"""`python -m bench.scoring [ROWS ...]`: the memory of `logparity score --input` with top 20, from Parquet to Parquet.

The server is a bare mock of vLLM, so the figures include the repairs in the command's own process.
"""

import sys
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet

from bench.memory import peak_of
from tests.support.mock_vllm import MockVllm, save_tokenizer
from tests.support.serving import in_thread


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, in_thread(MockVllm(remembers=False)) as url:
        command = [sys.executable, "-m", "logparity", "score", "--url", url, "--tokenizer", save_tokenizer(folder)]
        for rows in map(int, sys.argv[1:] or (10_000, 100_000)):
            source, target = Path(folder, "rows.parquet"), Path(folder, f"{rows}.parquet")
            pyarrow.parquet.write_table(pyarrow.table({"text": [f"Row {row:06}" for row in range(rows)]}), source)
            peak, seconds = peak_of([*command, "--input", source, "--output", target, "--alternatives", "20"])
            assert pyarrow.parquet.read_metadata(target).num_rows == rows
            size = target.with_suffix(".parquet.journal").stat().st_size / 1e6
            print(f"{rows:>9,} rows, {size:.0f} MB of results: a peak of {peak:.0f} MB, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
