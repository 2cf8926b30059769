import pytest

from tests.images.smolvlm import smolvlm
from tests.live.targets import launched
from tests.sidecar.probing import metric
from tests.support.pictures import SeeingOracle
from tests.support.serving import client_for, proxy_in_process

TARGETS = ("engine", "vllm", "vllm-scale-out", "llamacpp")


class AsLlamacppShows(SeeingOracle):
    """llama.cpp shows even a picture of one tile twice: as that tile, and as a whole.

    It also hands the template one string, so a message that opens with a picture has the space that a text has.
    """

    def render(self, request):
        whole = "<fake_token_around_image><global-img>"
        tile = "<fake_token_around_image><row_1_col_1>" + "<image>" * 64
        return super().render(request).replace(whole, f"{tile}\n\n{whole}").replace("User:<", "User: <")

    def pixels(self):
        return {name: value.repeat_interleave(2, 1) for name, value in super().pixels().items()}


@pytest.fixture(scope="package")
def server(request):
    if (name := request.config.getoption("--live")) not in TARGETS:
        pytest.exit(f"--images runs on one of: {', '.join(TARGETS)}", 2)
    return name


@pytest.fixture(scope="package")
def upstream(server):
    """The bare server's URL, or None for the engine."""
    folder = smolvlm()
    if server == "engine":
        yield None
        return
    if server == "llamacpp":
        flags = ["-m", folder / "model.gguf", "--mmproj", folder / "mmproj.gguf", "-a", "vlm", "--jinja"]
    else:
        flags = ["--model", folder, "--served-model-name", "vlm", "--skip-mm-profiling"]
        flags += ["--limit-mm-per-prompt", '{"image": 2}', *(["--enable-scale-out"] if server != "vllm" else [])]
    with launched(server.partition("-")[0], flags) as url:
        yield url


@pytest.fixture(scope="package")
def proxy(upstream):
    """Every reply that can be is audited. An audit that lacked the picture would find other values."""
    flags = ["--upstream", upstream] if upstream else ["--model", smolvlm()]
    with (
        proxy_in_process("--no-access-log", "--audit-rate=1", *flags) as url,
        client_for(url) as client,
    ):
        yield client
        assert metric(client, "audits_total", outcome="differed") == 0


@pytest.fixture(scope="package")
def seeing(server):
    return (AsLlamacppShows if server == "llamacpp" else SeeingOracle)(smolvlm())
