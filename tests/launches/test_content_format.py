"""vLLM hands some templates lists of parts, of which they print some. `--families` runs the remedy."""

import pytest

from tests.families.cases import AFTER_A_CALL, SYSTEM
from tests.families.scripts import SNOW, TOOLS
from tests.live.targets import launched
from tests.support.serving import client_for, proxy_in_thread
from tests.support.wire import CHAT
from tests.zoo.cases import user
from tests.zoo.servers import model_folder

PLAIN, TOLD = {"messages": [user(SNOW)]}, {"messages": [SYSTEM, user(SNOW)]}
CALLED = {"messages": AFTER_A_CALL, "tools": TOOLS}
ASKED = {"logprobs": True, "max_tokens": 2}


@pytest.mark.server("vllm")
@pytest.mark.parametrize(
    ("name", "garbled", "sound"), [("gemma", [TOLD, CALLED], [PLAIN]), ("kimi", [CALLED], [PLAIN, TOLD])]
)
def test_a_prompt_that_the_template_garbles_is_refused_or_marked(name, garbled, sound):
    flags = ["--model", model_folder(name, "families"), "--served-model-name", name]
    with launched("vllm", flags) as upstream, client_for(upstream) as bare, proxy_in_thread(upstream) as proxy:
        ids = bare.post("/tokenize", json=garbled[0] | {"model": name}).json()["tokens"]
        assert "'type': 'text'" in bare.post("/detokenize", json={"model": name, "tokens": ids}).json()["prompt"]

        for body in garbled:
            for path, fields in [(CHAT, ASKED), ("/v1/choices", {"options": ["Yes", "No"]})]:
                error = proxy.post(path, json=body | fields).json()["error"]
                assert "--chat-template-content-format string" in error["message"]
            assert proxy.post(CHAT, json=body | {"max_tokens": 2}).json()["logparity"] == {"inexact": ["C6"]}
        for body in sound:
            assert "logparity" not in proxy.post(CHAT, json=body | ASKED).raise_for_status().json()
