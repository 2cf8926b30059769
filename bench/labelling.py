"""`python -m bench.labelling`: the peak memory of `logparity choose` by rows, on a backend that answers at once."""

import json
import sys
import tempfile
from pathlib import Path

from bench.memory import peak_of
from tests.support.instant_choices import InstantChoices
from tests.support.serving import in_thread


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, in_thread(InstantChoices()) as url:
        for rows in (1000, 10_000):
            source, target = Path(folder, f"{rows}.jsonl"), Path(folder, f"{rows}.out")
            with source.open("w") as file:
                file.writelines(json.dumps({"text": f"{row} " + "word " * 180}) + "\n" for row in range(rows))
            command = [sys.executable, "-m", "logparity", "choose", "{text}", "-o", "a", "-o", "b", "--url", url]
            peak, seconds = peak_of([*command, "--input", source, "--output", target])
            print(f"{rows:>6} rows: peak {peak:.1f} MB, {seconds:.1f} s")


if __name__ == "__main__":
    main()
