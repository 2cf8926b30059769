"""The words for a file of rollouts held against a side."""

from logparity._reports.report import Cell, Figures, Report, cell, plots_of
from logparity._reports.text import counted, side_line, visible
from logparity_contract.entries import Json

_ROWS = {
    "smallest": ("min", ".4g"),
    "1%": ("p1", ".4g"),
    "10%": ("p10", ".4g"),
    "median": ("p50", ".4g"),
    "90%": ("p90", ".4g"),
    "99%": ("p99", ".4g"),
    "largest": ("max", ".4g"),
    "mean": ("mean", ".4g"),
    "outside 0.8 to 1.2": ("clipped_share", ".1%"),
    "effective sample size": ("effective_sample_size", ",.1f"),
    "as a share": ("effective_share", ".1%"),
}
_ADVICE = {
    "raw": "As far as that shows, they mean what B's do.",
    "tempered": "A trainer must divide its logits by that temperature to match them.",
    "truncated": "The sampler renormalised over its best tokens, as top_p, top_k and min_p do.",
    "unknown": "The weights may differ, or the sampler used penalties, a bias or a grammar.",
    "undecided": "Give more rollouts, with tokens that the model is not sure of.",
}
_SHIFTS = {0: "", 1: ", one place late", -1: ", one place early"}


def rollouts_report(result: Json) -> Report:
    ratios, diagnosis = (result["token_ratios"], result["rollout_ratios"]), result["diagnosis"]
    rows = {label: [cell(figures, *row) for figures in ratios] for label, row in _ROWS.items()}
    ratios_note = (
        "A ratio is B's raw probability over the file's, with the file as it stands. Intervals are 95%, over rollouts. "
        f"KL(sampler‖B) is estimated at {result['kl']:.2e}."
    )
    if diagnosis["meaning"] in ("tempered", "truncated"):
        ratios_note += f" With B {diagnosis['meaning']} alike it is {result['kl_as_meant']:.2e}, which --max-kl limits."
    fits = {_name(fit["meaning"], fit): [Cell(f"{fit['error']:.2g}")] for fit in diagnosis["fits"]}
    fits_note = (
        f"On {counted(diagnosis['tokens'], 'token')} that the model is not sure of, without the worst 5%. "
        "The simplest meaning stands, unless another fits much better."
    )
    warnings = [
        f"{counted(result[f'skipped_{noun}s'], noun)} had no value in the file."
        for noun in ("rollout", "token")
        if result[f"skipped_{noun}s"]
    ]
    warnings += [
        visible(f"`{name}` is no mask that is known here, and was not applied.") for name in result["unknown_masks"]
    ]
    if diagnosis["outlier_share"]:
        warnings.append(f"{diagnosis['outlier_share']:.1%} of the values that were tried miss that by over 0.5 nats.")
    extent = f"{counted(result['tokens'], 'token')} of {counted(result['rollouts'], 'rollout')}"
    if result["masked_tokens"]:
        extent += f", without {result['masked_tokens']:,} that are masked"
    return Report(
        sides={"File": extent, "B": side_line(result["b"])},
        verdict=_verdict(diagnosis),
        warnings=warnings,
        headline={
            "meaning": diagnosis["meaning"],
            "effective tokens": f"{ratios[0]['effective_share']:.1%}",
            "effective rollouts": f"{ratios[1]['effective_share']:.1%}",
        },
        tables=[
            Figures(["importance ratio", "of a token", "of a rollout"], rows, ratios_note),
            *([Figures(["meaning", "mean error, in nats"], fits, fits_note)] if fits else []),
        ],
        plots=plots_of(result, "the file's"),
        worst=result["worst_tokens"],
        names=("file", "B"),
        trajectory=result.get("trajectory", ()),
    )


def _name(meaning: str, fit: Json) -> str:
    ends = dict.fromkeys(f"{end:.2f}" for end in fit["temperature_range"] or ())
    return meaning + (f" at temperature {' to '.join(ends)}" if ends else "") + _SHIFTS[fit["shift"]]


def _verdict(diagnosis: Json) -> str:
    meaning = diagnosis["meaning"]
    if meaning == "unknown":
        return f"No meaning fits the file's values. {_ADVICE[meaning]}"
    if meaning == "undecided":
        return f"The file is too small to tell what its values mean. {_ADVICE[meaning]}"
    if meaning == "shifted":
        owner = "before" if diagnosis["shift"] == 1 else "after"
        rest = _name(diagnosis["unshifted"], diagnosis | {"shift": 0})
        return f"The file's values are shifted by one: each belongs to the token {owner} it. Put back, they are {rest}."
    found = f"{_name(meaning, diagnosis)}, with a mean error of {diagnosis['error']:.2g} nats"
    return f"The file's values are {found}. {_ADVICE[meaning]}"
