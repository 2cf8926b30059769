"""Holds a streamed message against the stream that the server sent to the proxy in the same run."""

import threading
from functools import cached_property

from tests.support.captures import Recorder
from tests.support.serving import proxy_in_thread
from tests.support.wire import CHAT, reply_of
from tests.zoo.verifying import is_same_message, messages_of


def says_the_same(reply, other, request):
    return is_same_message(messages_of(reply)[0], messages_of(other)[0], request.get("stop", ()))


def ends_at_a_stop(reply, other, request):
    """Whether it begins the other. A stop string in a call's markup is in the tokens, and not in the message."""
    (*texts, calls, _), (*other_texts, other_calls, _) = messages_of(reply)[0], messages_of(other)[0]
    entries = reply["choices"][0]["logprobs"]["content"]
    written = bytes(byte for entry in entries for byte in entry["bytes"] or ()).decode(errors="replace")
    own, theirs = ("".join(f"{name} {arguments or ''}" for name, arguments in some) for some in (calls, other_calls))
    is_met = any(stop in written and stop not in own for stop in request.get("stop", ()))
    return is_met and texts == other_texts and theirs.startswith(own)


class Listener:
    """A second proxy, started on first use, whose calls are recorded."""

    def __init__(self, url, folder, stack):
        self._url, self._folder, self._stack = url, folder, stack
        self._recorder, self._lock = Recorder(url), threading.Lock()

    @cached_property
    def _proxy(self):
        tokenizer = str(self._folder)  # a record has no local paths
        return self._stack.enter_context(proxy_in_thread(self._url, transport=self._recorder, tokenizer=tokenizer))

    def passes_the_stream_on(self, request):
        with self._lock:
            proxy = self._proxy
            self._recorder.take()
            ours = reply_of(request, proxy.post(CHAT, json=request).text)
            calls = [call for call in self._recorder.take() if call["request"]["path"] == CHAT]
        streams = [call["response"]["text"] for call in calls if call["request"]["body"].get("stream")]
        if len(streams) != 1:
            return False
        theirs = reply_of(request, streams[0])
        return says_the_same(ours, theirs, request) or ends_at_a_stop(ours, theirs, request)
