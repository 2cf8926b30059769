"""vLLM hands Gemma 4's template lists of parts, of which it prints some. `--families` runs the remedy."""

import pytest

from tests.families.cases import AFTER_A_CALL, SYSTEM
from tests.families.scripts import SNOW, TOOLS
from tests.live.targets import launched
from tests.support.serving import client_for, proxy_in_thread
from tests.support.wire import CHAT
from tests.zoo.cases import user
from tests.zoo.servers import model_folder


@pytest.mark.server("vllm")
def test_a_prompt_that_the_template_garbles_is_refused_or_marked():
    flags = ["--model", model_folder("gemma", "families"), "--served-model-name", "gemma"]
    told, asked = {"messages": [SYSTEM, user(SNOW)], "model": "gemma"}, {"logprobs": True, "max_tokens": 2}
    with launched("vllm", flags) as upstream, client_for(upstream) as bare, proxy_in_thread(upstream) as proxy:
        ids = bare.post("/tokenize", json=told).json()["tokens"]
        assert "'type': 'text'" in bare.post("/detokenize", json={"model": "gemma", "tokens": ids}).json()["prompt"]

        for path, body in [
            (CHAT, told | asked),
            (CHAT, {"messages": AFTER_A_CALL, "tools": TOOLS} | asked),
            ("/v1/choices", told | {"options": ["Yes", "No"]}),
        ]:
            assert "--chat-template-content-format string" in proxy.post(path, json=body).json()["error"]["message"]
        assert proxy.post(CHAT, json=told | {"max_tokens": 2}).json()["logparity"] == {"inexact": ["C6"]}
        assert "logparity" not in proxy.post(CHAT, json={"messages": [user(SNOW)]} | asked).raise_for_status().json()
