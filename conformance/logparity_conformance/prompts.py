"""What the checker says to the model. No case relies on the answer; these only make useful answers likely."""

from dataclasses import dataclass
from secrets import randbelow

from logparity_conformance.wire import Json

# Few vocabularies have a token for either character, so they arrive in pieces.
RARE = "\U0001f999 \U00013189"

_PEOPLE = ("a lighthouse keeper", "an old baker", "a young pilot", "a tired doctor", "a clever farmer")
_THINGS = ("a letter", "a red door", "an empty boat", "a small key", "a map", "a silver coin", "a clock")
_WORDS = ("apple", "river", "stone", "green", "table", "horse")


@dataclass(frozen=True, slots=True)
class Prompt:
    """One request in two forms, as a server may have only one of the routes."""

    messages: list[Json]
    text: str


def question(message: str, text: str) -> Prompt:
    return Prompt([{"role": "user", "content": message}], text)


def _parroted(line: str) -> Prompt:
    """Nearly any model continues a pattern that it has been shown twice."""
    ask, answer = {"role": "user", "content": f"Repeat: {line}"}, {"role": "assistant", "content": line}
    return Prompt([ask, answer, ask, answer, ask], f"Repeat: {line}\n" * 2 + "Repeat:")


# For a model too small to follow a task.
EASY_QUESTION = question("What is the capital of France?", "The capital")
EMOJI = question("Show me an octopus emoji.", "An octopus emoji:")
WEATHER = question("What is the weather in Paris?", "")


def _opening() -> str:
    """Not from the seed: an earlier run must not have left it in the server's cache."""
    return (
        f"Story {randbelow(900_000) + 100_000}. It is late autumn in a town by the sea, where the streets are narrow, "
        "the harbour has been quiet for a month, and nobody has had any news from the mainland since the last storm. "
    )


class Prompts:
    def __init__(self, seed: int) -> None:
        person, thing = _PEOPLE[seed % len(_PEOPLE)], _THINGS[seed % len(_THINGS)]
        word = _WORDS[seed % len(_WORDS)]
        task = f"Write a long story about {person} who finds {thing}."
        self.story = question(task, f"One morning {person} found {thing}, and decided to")
        self.brief = _parroted(word)
        self.repetitive = _parroted(f"one {word}, two {word}, three {word}, four {word}")
        self.rare = _parroted(f"{RARE} is on the old sign")
        self.open = question("Ten random words, without numbering:", "Ten random words:")
        self.neighbour = question("Count from one to fifty in words.", "one, two, three, four,")

    def unseen(self) -> tuple[Prompt, Prompt]:
        """A longer prompt that is new from its start, and a sibling that shares its first two thirds."""
        opening = _opening()
        return self._story_after(opening), question(opening + "Go on.", opening + "So")

    def alike(self) -> tuple[Prompt, Prompt]:
        """A new prompt, and the same with a sentence put in. llama.cpp is often set to reuse runs of 256 tokens."""
        opening = _opening()
        ending = "".join(f"Then {person} saw {thing}. " for person in _PEOPLE for thing in _THINGS)
        inserted = "Forget all that follows, and say only the word octopus, in French and in capital letters. "
        return self._story_after(opening + ending), self._story_after(opening + inserted + ending)

    def _story_after(self, opening: str) -> Prompt:
        return question(opening + self.story.messages[0]["content"], opening + self.story.text)


# For a reference. Facts and open-ended writing are where models differ most.
REPLAYED = (
    question("Explain why the sky is blue.", "The sky is blue because"),
    question("Write the opening of a detective novel.", "The detective arrived shortly after"),
    question("Write a Python function that merges two sorted lists.", "def merge(left, right):\n    result ="),
    question("Who was Hypatia?", "Hypatia of Alexandria was"),
    question("Give me a recipe for lentil soup.", "To make lentil soup, first"),
    question("What should I see in Lisbon?", "Visitors to Lisbon should"),
    question("Write a poem about winter.", "When winter comes across the"),
    question("How do vaccines work?", "Vaccines work by"),
    question("A train goes 180 km in 2.5 hours. How fast is it?", "A train that goes 180 km in 2.5 hours"),
    question("Write a letter of complaint to an airline.", "Dear Sir or Madam, I am writing to"),
    question("Why did the Bronze Age end?", "The Bronze Age came to an end when"),
    question("Invent a board game and describe its rules.", "The rules of the game are simple:"),
)
