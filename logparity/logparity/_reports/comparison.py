"""The words for a comparison of two sides."""

import math

from logparity._measuring.mismatches import place_of
from logparity._reports.report import Figures, Report, cell, plots_of
from logparity._reports.text import counted, side_line, visible
from logparity_contract.entries import Json

_ROWS = {
    "KL(A‖B), at least": ("kl", ".2e"),
    "top-1 agreement": ("top1_agreement", ".1%"),
    "perplexity, B / A": ("perplexity_ratio", ".4f"),
    "|difference|, median": ("difference_p50", ".2g"),
    "|difference|, 90%": ("difference_p90", ".2g"),
    "|difference|, 99%": ("difference_p99", ".2g"),
    "|difference|, largest": ("difference_max", ".2g"),
}
_VERDICTS = {
    True: "A and B differ by more than their own noise",
    False: "No difference beyond noise and rounding was shown",
    None: "More prompts are needed to tell a difference from noise",
}
_KINDS = {"tokenizer": "tokenizers", "chat_template": "chat templates"}

# Each holds below its KL. The figures are those of docs/comparing.md, for SmolLM2-135M-Instruct on llama.cpp.
_SIZES = {
    1e-6: "negligible: float32's rounding gives as much",
    0.001: "very small: less than quantizing a small model to 8 bits gives (0.003)",
    0.01: "small: about what quantizing a small model to 8 bits gives (0.003)",
    0.1: "moderate: between what quantizing a small model to 8 bits (0.003) and to 4 bits (0.2) gives",
    0.5: "large: about what quantizing a small model to 4 bits gives (0.2)",
    math.inf: "very large: more than quantizing a small model to 4 bits gives (0.2)",
}


def size_of(kl: float) -> str:
    return f"A KL of {kl:.2g} is {next(words for below, words in _SIZES.items() if kl <= below)}."


def comparison_report(result: Json) -> Report:
    columns = (result, result["a"]["noise"], result["b"]["noise"])
    rows = {label: [cell(figures, *row) for figures in columns] for label, row in _ROWS.items()}
    note = (
        "Intervals are 95%, over prompts. A difference is B's logprob minus A's, in nats. Noise is a side against "
        f"itself. KL from the {result['alternatives']} best tokens is a lower bound on that of the whole vocabulary."
    )
    extent = f"{counted(result['tokens'], 'token')} of {counted(result['prompts'], 'prompt')}"
    if result["generated_prompts"]:
        extent += f" ({result['generated_prompts']:,} with A's own reply)"
    warnings = [_mismatch(mismatch) for mismatch in result["mismatches"]]
    if result["skipped_prompts"]:
        warnings.append(f"{counted(result['skipped_prompts'], 'prompt')} had no token to score.")
    return Report(
        sides={"A": side_line(result["a"]), "B": side_line(result["b"])},
        verdict=f"{_VERDICTS[result['differs']]}, on {extent}. {size_of(result['kl'])}",
        warnings=warnings,
        headline={label: cells[0].text for label, cells in list(rows.items())[:3]},
        tables=[Figures(["", "A against B", "A's noise", "B's noise"], rows, note)],
        plots=plots_of(result, "A's"),
        worst=result["worst_tokens"],
        names=("A", "B"),
    )


def _mismatch(mismatch: Json) -> str:
    where = "in a sample conversation"
    if mismatch["line"] is not None:
        where = f"on {counted(mismatch['prompts'], 'prompt')}, first on line {mismatch['line']}"
    effect = "Both sides scored A's tokens, so the figures leave this out."
    return visible(f"The {_KINDS[mismatch['kind']]} differ {where}: {place_of(mismatch)}. {effect}")
