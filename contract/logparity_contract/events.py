"""Server-sent events, split on bytes: text splitters also break at U+2028 and U+0085, which JSON may hold."""

from logparity_contract.errors import UpstreamFault

DONE = b"[DONE]"
_OTHER_FIELDS = (b":", b"event:", b"id:", b"retry:")


class EventParser:
    """Feed it bytes, cut anywhere, and it returns the data of each event once the event is whole.

    The standard skips a line that it does not know. Here that could be a garbled token, so it ends the stream.
    """

    def __init__(self) -> None:
        self.fault: UpstreamFault | None = None
        self._unfinished_line: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, data: bytes) -> list[bytes]:
        if not data or self.fault:
            return []
        if not (self._unfinished_line or self._data) and _is_one_event(data):  # as most reads are
            self._after_cr = False
            return [data[6:-2]]
        skip_lf, self._after_cr = self._after_cr, data.endswith(b"\r")
        if skip_lf:
            data = data.removeprefix(b"\n")
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = b"".join([*self._unfinished_line, lines[0]])
            self._unfinished_line.clear()
        if rest:
            self._unfinished_line.append(rest)

        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data.clear()
            elif line and not line.startswith(_OTHER_FIELDS):
                self.fault = UpstreamFault("The upstream's stream holds a line that is no part of an event.")
                break
        return events


def _is_one_event(data: bytes) -> bool:
    return data[:6] == b"data: " and data.find(b"\n") == len(data) - 2 and data[-1:] == b"\n" and b"\r" not in data


class LineParser:
    """The same for JSON lines."""

    fault = None

    def __init__(self) -> None:
        self._unfinished: list[bytes] = []

    def feed(self, data: bytes) -> list[bytes]:
        self._unfinished.append(data)
        if b"\n" not in data:
            return []
        *lines, rest = b"".join(self._unfinished).split(b"\n")
        self._unfinished = [rest]
        return [line for line in lines if line.strip()]


def encode_event(data: bytes) -> bytes:
    return b"data: " + data.replace(b"\n", b"\ndata: ") + b"\n\n"
