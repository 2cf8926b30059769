"""`python -m bench.startup`: the CPU time of `logparity --help`, beside that of importing typer with rich."""

import resource
import statistics
import subprocess
import sys

ROUNDS = 21
_COMMANDS = {
    "import typer, rich": ["-c", "import typer, rich.console"],
    "import typer, with the parts of rich that its help uses": ["-c", "import typer.rich_utils"],
    "logparity --help": ["-m", "logparity", "--help"],
}


def _seconds(arguments: list[str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    rounds = [list(map(_seconds, _COMMANDS.values())) for _ in range(ROUNDS)]
    medians = list(map(statistics.median, zip(*rounds, strict=True)))
    for name, seconds in zip(_COMMANDS, medians, strict=True):
        print(f"{name:<58}{1000 * seconds:>5.0f} ms; --help takes {medians[-1] / seconds:.2f}x")


if __name__ == "__main__":
    main()
