from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from logparity_contract.events import EventParser, encode_event

lines = st.text(st.sampled_from("a :{}\u2028\u0085\x0b🦙"), max_size=6).map(str.encode)
payloads = st.lists(st.lists(lines, min_size=1, max_size=3), max_size=5)


def parse(chunks):
    parser = EventParser()
    return [event for chunk in chunks for event in parser.feed(chunk)]


@given(payloads, st.sampled_from([b"\n", b"\r\n", b"\r"]), st.sampled_from([[], [b": ping"], [b"event: x"]]), st.data())
def test_any_split_gives_the_events_that_were_sent(events, newline, noise, data):
    wire = b"".join(newline.join([*noise, *(b"data: " + line for line in event), b"", b""]) for event in events)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(wire))))), len(wire)]
    expected = [b"\n".join(event) for event in events]
    assert parse([wire]) == expected
    assert parse(wire[i : i + 1] for i in range(len(wire))) == expected
    assert parse(wire[start:end] for start, end in pairwise(cuts)) == expected


@given(payloads)
def test_encoded_events_read_back(events):
    expected = [b"\n".join(event) for event in events]
    assert parse(map(encode_event, expected)) == expected


def test_the_space_is_optional_and_an_unfinished_event_is_not_given():
    assert parse([b"data:1\n\ndata: 2\n"]) == [b"1"]
