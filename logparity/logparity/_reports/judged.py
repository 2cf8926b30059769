"""Says in words how far a run's labels can be trusted."""

import math

from logparity._reports.text import counted, quoted, visible
from logparity_contract.entries import Json

_ENOUGH_ROWS, _NEARLY_ALL = 20, 0.95


def verdicts(summary: Json) -> list[str]:
    answers = summary["answers"] if summary["answers"] and summary["answers"]["judged"] else None
    lines = [*_accuracy(answers), _for_precision(answers["for_precision"])] if answers else []
    if summary["expected_value"] is not None:
        error = f", and {answers['mean_absolute_error']:.2f} from the known answer on average" if answers else ""
        lines.append(f"The expected value is {summary['expected_value']:.2f} over all rows{error}.")
    if summary["flips"] is not None:
        lines.append(f"Asked in one order alone, the model chooses otherwise {summary['flips']:.1%} of the time.")
    if summary["calibration"] is not None:
        lines.append(visible(f"The probabilities are calibrated, by {summary['calibration']}."))
    return lines


def doubts(summary: Json) -> list[str]:
    lines, answers, commonest = [], summary["answers"], summary["most_chosen"]
    if summary["labelled"] >= _ENOUGH_ROWS and commonest["rows"] >= _NEARLY_ALL * summary["labelled"]:
        advice = (
            "" if summary["flips"] is not None else " If your own prompt lists the options, `rotate` them in a task."
        )
        lines.append(
            f"Warning: {quoted(commonest['label'])} is chosen in {commonest['rows']:,} of {summary['labelled']:,} "
            f"rows. Unless the data is so, the model favours that label or its place.{advice}"
        )
    if answers and answers["judged"] and not answers["beats_baseline"]:
        baseline = answers["baseline"]
        how = "no better" if answers["accuracy"] <= baseline["accuracy"] else "not clearly better"
        lines.append(
            f"Warning: the model is {how} than the baseline of always answering {quoted(baseline['label'])}. "
            "A small calibration error does not make up for that."
        )
    return lines


def coverage(answers: Json) -> tuple[list[str], list[list[str]]]:
    rows = [
        [_threshold(kept["threshold"]), f"{kept['rows']:,}", f"{kept['coverage']:.0%}", f"{kept['accuracy']:.1%}"]
        for kept in answers["coverage"]
    ]
    return ["probability from", "rows", "of all", "right"], rows


def _accuracy(answers: Json) -> list[str]:
    (low, high), baseline = answers["accuracy_interval"], answers["baseline"]
    auc = "" if answers["auc"] is None else f" AUC {answers['auc']:.3f}."
    return [
        f"Accuracy {answers['accuracy']:.1%} ({low:.1%} to {high:.1%}): {answers['correct']:,} of "
        f"{counted(answers['judged'], 'row')}. Calibration error {answers['calibration_error']:.1%}.",
        f"Always answering {quoted(baseline['label'])} gets {baseline['accuracy']:.1%}. "
        f"Mean F1 {answers['f1']:.3f}.{auc} Brier score {answers['brier']:.3f}.",
    ]


def _for_precision(found: Json) -> str:
    wanted, kept = f"{100 * found['wanted']:g}%", found["reached"]
    if kept is None:
        return f"At no probability are {wanted} of the choices right."
    low, high = kept["accuracy_interval"]
    return (
        f"For a precision of {wanted}, keep the rows from a probability of {_threshold(kept['threshold'])}: "
        f"{kept['coverage']:.0%} of them, of which {kept['accuracy']:.1%} ({low:.1%} to {high:.1%}) are right."
    )


def _threshold(probability: float) -> str:
    """Rounded down, with as many digits as tell it from 1."""
    digits = 3 + max(0, math.floor(-math.log10(1 - probability)))
    return f"{math.floor(probability * 10**digits) / 10**digits:.{digits}f}"
