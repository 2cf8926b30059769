"""Runs `logparity score`, and saves what it prints as docs/score.svg."""

import io
import os
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The capital of France is Paris, and the capital of Italy is Rome.\nThe capital of Spain is Toronto, of course."
WIDTH = 88
# Rich's own frame would load a font from elsewhere.
FRAME = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>.{unique_id}-matrix {{ font: {char_height}px monospace; }}
{styles}</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}<g class="{unique_id}-matrix">{matrix}</g></g>
</svg>
"""


def main() -> None:
    command = [sys.executable, "-m", "logparity", "score", TEXT, "--engine", MODEL]
    terminal = {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm", "COLUMNS": str(WIDTH)}
    printed = subprocess.run(command, env=os.environ | terminal, capture_output=True, text=True, check=True).stdout
    console = Console(record=True, width=WIDTH, file=io.StringIO())
    console.print(Text.from_ansi(printed.rstrip()))
    svg = console.export_svg(title="", code_format=FRAME, unique_id="score")
    (Path(__file__).parents[1] / "docs/score.svg").write_text(svg, encoding="utf-8")


if __name__ == "__main__":
    main()
