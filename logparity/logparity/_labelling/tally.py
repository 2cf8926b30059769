"""The summary of a labelling run: its accuracy, its calibration and its worst mistakes."""

import bisect
import math
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass
from operator import itemgetter

from logparity._datasets.fields import BadRow, as_text
from logparity._datasets.pictures import Pictures
from logparity._datasets.task import Tally
from logparity._errors import LogparityError
from logparity._files.reading import folded
from logparity._labelling.judging import Judging
from logparity._labelling.task import Task
from logparity._reports.labels import EXPECTED_TOKENS, LITTLE_MASS, low_mass_warning
from logparity._requests.asking import Asker
from logparity_contract import paths
from logparity_contract.entries import Json

SUMMARY_VERSION = 1
_ROWS_BEFORE_A_WARNING = 50
_WORST_ROWS, _SHOWN_CHARACTERS = 10, 200


@dataclass(slots=True)
class Counts:
    labelled: int = 0
    bad: int = 0
    resumed: int = 0  # of both
    shortened: int = 0
    inexact: int = 0
    low_mass: int = 0
    thoughts_cut: int = 0


class LabelTally(Tally):
    def __init__(self, task: Task, precision: float) -> None:
        self.counts, self.rows = Counts(), 0
        self._first_of_low_mass: Json | None = None
        self._expected: Json | None = None
        self._worst: list[Json] = []
        self._task = task
        self._model: str | None = None
        self._mass = 0.0
        self._unanswered = self._unmatched = 0
        self._first_unmatched: str | None = None
        self._judging = Judging(precision, task.scale)
        self._chosen: Counter[int] = Counter()  # by place
        self._rotated = 0
        self._flips = self._expected_values = 0.0
        self._calibration: str | None = None

    @property
    def starts_badly(self) -> bool:
        return self.counts.labelled == _ROWS_BEFORE_A_WARNING and self.counts.low_mass > self.counts.labelled / 2

    async def warning(self, asker: Asker, pictures: Pictures) -> str | None:
        if (record := self._first_of_low_mass) is None:
            return None
        with suppress(LogparityError, BadRow):
            (body,), _ = pictures.attached([self._task.questions(record["row"])[0].body])
            reply = await asker.ask_once(paths.CHOICES, body | {"top_logprobs": EXPECTED_TOKENS})
            tokens = [{"token": one["token"], "logprob": one["logprob"]} for one in reply.get("top_logprobs", ())]
            self._expected = _place(record) | {"tokens": tokens} if tokens else None
        return low_mass_warning(self.summary())

    @property
    def mean_mass(self) -> float | None:
        return self._mass / self.counts.labelled if self.counts.labelled else None

    def add(self, record: Json, *, is_resumed: bool) -> None:
        counts = self.counts
        self.rows += 1
        counts.resumed += is_resumed
        if "error" in record:
            counts.bad += 1
            return
        mass = record["mass"] if "mass" in record else sum(map(math.exp, record["logprobs"].values()))
        self._model = record["model"]
        self._mass += mass
        counts.labelled += 1
        if mass < LITTLE_MASS:
            counts.low_mass += 1
            self._first_of_low_mass = self._first_of_low_mass or record
        counts.shortened += "kept_characters" in record
        counts.inexact += "inexact" in record
        counts.thoughts_cut += record.get("reasoning_cut", False)
        self._rotated += "flips" in record
        self._flips += record.get("flips", 0)
        self._expected_values += record.get("expected_value", 0)
        self._calibration = record.get("calibration")
        labels = self._task.labels(record["row"])
        self._chosen[labels.index(record["choice"])] += 1
        answer = record.get("answer")
        if answer is None:
            self._unanswered += 1
        elif answer not in record["probabilities"]:
            self._unmatched += 1
            self._first_unmatched = self._first_unmatched or answer
        else:
            self._judge(record, labels, answer)

    def _judge(self, record: Json, labels: list[str], answer: str) -> None:
        # A row may have one option twice, which is one label.
        left = dict(record["probabilities"])
        self._judging.add(
            [left.pop(label, 0.0) for label in labels], labels.index(answer), labels.index(record["choice"])
        )
        if record["choice"] != answer:
            self._note_mistake(record, answer)

    def _note_mistake(self, record: Json, answer: str) -> None:
        """The worst are those that gave the right answer the least probability."""
        chance = record["probabilities"][answer]
        if len(self._worst) == _WORST_ROWS and chance >= self._worst[-1]["answer_probability"]:
            return
        read = set(map(folded, self._task.fields))
        text = " | ".join(as_text(value) for name, value in record["row"].items() if folded(name) in read)
        mistake = {"text": text[:_SHOWN_CHARACTERS], "answer": answer, "choice": record["choice"]}
        worst = _place(record) | mistake | {"answer_probability": chance}
        bisect.insort(self._worst, worst, key=itemgetter("answer_probability"))
        del self._worst[_WORST_ROWS:]

    def summary(self) -> Json:
        head = {"version": SUMMARY_VERSION, "task": self._task.digest, "model": self._model, "rows": self.rows}
        answers = self._answers() if self._task.answer else None
        findings = {"mean_mass": self.mean_mass, "expected": self._expected, "answers": answers} | self._habits()
        return head | asdict(self.counts) | findings | {"prompt": self._task.text, "worst_rows": self._worst}

    def _answers(self) -> Json:
        left_out = {"unanswered": self._unanswered, "unmatched": self._unmatched}
        return left_out | {"first_unmatched": self._first_unmatched} | self._judging.summary(self._label_names())

    def _habits(self) -> Json:
        """What can be said without known answers."""
        labelled, commonest = self.counts.labelled, None
        for place, rows in self._chosen.most_common(1):
            commonest = {"label": self._label_names()[place], "rows": rows}
        return {
            "most_chosen": commonest,
            "flips": self._flips / self._rotated if self._rotated else None,
            "expected_value": self._expected_values / labelled if labelled and self._task.scale else None,
            "calibration": self._calibration,
        }

    def _label_names(self) -> list[str]:
        """Options from the row go by their place."""
        if self._task.fixed_labels:
            return self._task.fixed_labels
        places = range(1 + max([*self._chosen, *map(max, self._judging.confusion)], default=-1))
        return [self._task.markers[place] if self._task.markers else f"#{place}" for place in places]


def _place(record: Json) -> Json:
    return {"input": record.get("input"), "line": record["line"]}
