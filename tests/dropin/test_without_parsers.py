"""For gpt-oss and Gemma 4, SGLang's chat route keeps special tokens in the content, even with no parser."""

import pytest

from tests.families.servers import FamilySetup
from tests.support.wire import CHAT


class WithoutParsers(FamilySetup):
    def parser_flags(self):
        flags = super().parser_flags()
        return flags[flags.index("--json-model-override-args") :]


@pytest.mark.server("sglang")
@pytest.mark.usefixtures("launch")
@pytest.mark.parametrize("family", ["channels", "gemma"])
def test_logprobs_leave_the_content_as_the_server_writes_it(running, family):
    running.close()
    asked = {
        "model": family,
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "chat_template_kwargs": {"enable_thinking": True},
        "temperature": 0,
        "max_tokens": 40,
    }
    with WithoutParsers("sglang", family).clients() as (proxy, server):
        bare = server.post(CHAT, json=asked).json()["choices"][0]["message"]["content"]
        (choice,) = proxy.post(CHAT, json=asked | {"logprobs": True}).json()["choices"]
    assert "<|channel" in bare
    assert choice["message"]["content"] == bare
    assert "".join(entry["token"] for entry in choice["logprobs"]["content"]) == bare
