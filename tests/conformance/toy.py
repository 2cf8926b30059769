"""A language model small enough to check thousands of times: random words, and copying of what it has seen."""

import codecs
from functools import lru_cache

import numpy as np

_WORDS = """a about after all and back bird boat but by came cloud cold could day did dog door down each far find fire
for found from go good green had hand he her hill home horse house how if in into it just key king knew lamp last left
letter light like little long look made man map more morning near never new night no not now of old on one open or out
over rain ran red river road runs said saw sea she ship sky small so some stone story table that the then there they
three time to took town tree two under up very was water way we well went were what when who wind with wood apple four
"""
SPECIAL = {256: "<s>", 257: "<end>", 258: "<user>", 259: "<assistant>"}
START, END, USER, ASSISTANT = SPECIAL
PIECES = [
    *(bytes([byte]) for byte in range(256)),
    *(name.encode() for name in SPECIAL.values()),
    *(f" {word}".encode() for word in _WORDS.split()),
]
_FIRST_WORD = ASSISTANT + 1
_IDS = {piece: token for token, piece in enumerate(PIECES)}
_LONGEST = max(map(len, PIECES))


def encode(text):
    data, ids = text.encode(), []
    while data:
        piece = next(data[:size] for size in range(_LONGEST, 0, -1) if data[:size] in _IDS)
        ids.append(_IDS[piece])
        data = data[len(piece) :]
    return ids


def text_bytes(ids):
    return b"".join(PIECES[token] for token in ids if token not in SPECIAL)


def decode(ids, *, final=True):
    return codecs.getincrementaldecoder("utf-8")("replace").decode(text_bytes(ids), final)


def spell(token, prefix=""):
    try:
        return PIECES[token].decode()
    except UnicodeDecodeError:
        return f"{prefix}\\x{token:02x}"


def render(messages, *, closed=True):
    ids = []
    for message in messages:
        ids += [USER if message["role"] == "user" else ASSISTANT, *encode(message["content"]), END]
    return [*ids, ASSISTANT] if closed else ids[:-1]


@lru_cache(50_000)
def logits(weights, ids):
    """`weights` is a number that stands for a whole model."""
    row = np.random.default_rng([weights, *ids]).normal(0, 2, len(PIECES))
    row[_FIRST_WORD:] += 14
    if any(ids[start : start + 4] == ids[-4:] for start in range(len(ids) - 4)):
        row[ids[_longest_match(ids) + 1]] = 26
    return row


def _longest_match(ids):
    """Where the earlier run ends that is most like the last tokens."""

    def length(end):
        return next((back for back in range(end + 1) if ids[end - back] != ids[-1 - back]), end + 1)

    return max(range(len(ids) - 1), key=length)


def log_softmax(row):
    shifted = row - row.max()
    return shifted - np.log(np.exp(shifted).sum())
