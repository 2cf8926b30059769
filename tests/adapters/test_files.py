"""Finding a tokenizer: in a folder, on a hub that may fail, and in its cache."""

import asyncio
import json
import os
import time
from pathlib import Path

import pytest
from huggingface_hub import constants

from logparity_adapters.tokenizing import hub as fetching
from logparity_adapters.tokenizing.codecs import read_codec
from logparity_adapters.tokenizing.tokenizer import Tokenizer
from logparity_contract.errors import NoTokenizer
from tests.support.mock_hub import REPOSITORY, MockHub, as_the_hub, point_client_at
from tests.support.mock_vllm import SIZE, save_tokenizer
from tests.support.serving import free_port

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def definition(tmp_path_factory):
    return Path(save_tokenizer(tmp_path_factory.mktemp("tokenizer")), "tokenizer.json").read_bytes()


@pytest.fixture(params=["hub", "mirror"])
def hub(request, definition, tmp_path, monkeypatch):
    files = {"tokenizer.json": definition, "tokenizer.model": b"unused", "chat_template.jinja": b"first"}
    with as_the_hub(MockHub(files, is_mirror=request.param == "mirror"), tmp_path / "cache", monkeypatch) as hub:
        yield hub


async def template_of(*sources):
    tokenizer, _ = await Tokenizer.load(sources or [REPOSITORY])
    return tokenizer.info["chat_template"]


async def test_only_what_is_used_is_downloaded_and_only_once(hub):
    assert await template_of() == "first"
    assert hub.downloaded() == ["tokenizer.json", "chat_template.jinja"]
    hub.received.clear()
    assert await template_of() == "first"
    assert set(hub.received) == {("HEAD", "tokenizer.json")}


async def test_a_new_revision_replaces_the_cached_one(hub):
    await template_of()
    hub.commit, hub.files["chat_template.jinja"] = "2" * 40, b"second"
    assert await template_of() == "second"


@pytest.mark.parametrize("status", [429, 500, 503])
@pytest.mark.parametrize("failing", ["tokenizer.json", "chat_template.jinja"])
async def test_an_outage_is_never_taken_for_an_absent_file(hub, failing, status):
    hub.fault = lambda _method, name: status if name == failing else None
    with pytest.raises(NoTokenizer, match=f"status {status}"):
        await template_of()
    hub.fault = lambda _method, _name: status  # and what was fetched by then is not taken for the whole
    with pytest.raises(NoTokenizer, match=f"status {status}"):
        await template_of()
    hub.fault = lambda _method, _name: None
    assert await template_of() == "first"


async def test_an_outage_does_not_lead_to_the_next_source(hub, definition, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(definition)
    assert await template_of("someone/else", str(tmp_path)) is None
    hub.fault = lambda _method, _name: 503
    with pytest.raises(NoTokenizer, match="status 503"):
        await template_of(REPOSITORY, str(tmp_path))


@pytest.mark.parametrize("fault", [503, "hang", "closed"])
async def test_a_warm_cache_serves_after_one_call_to_a_dead_hub(hub, fault, tmp_path, monkeypatch):
    await template_of()
    monkeypatch.setattr(fetching, "_ANSWER_SECONDS", 0.2)
    if fault == "closed":
        point_client_at(f"http://127.0.0.1:{free_port()}", tmp_path / "cache", monkeypatch)
    hub.fault, hub.received = lambda _method, _name: fault, []
    assert await template_of() == "first"
    assert len(hub.received) <= 1


async def test_offline_the_cache_is_taken_as_it_is(hub, monkeypatch):
    hub.fault = lambda _method, name: 503 if name == "chat_template.jinja" else None
    with pytest.raises(NoTokenizer, match="HF_HUB_OFFLINE=1"):
        await template_of()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.received.clear()
    assert (await template_of(), hub.received) == (None, [])
    with pytest.raises(NoTokenizer, match="HF_HUB_OFFLINE is set"):
        await template_of("someone/else")


async def test_a_gated_repository_names_the_token(hub, monkeypatch):
    hub.token = "hf_secret"
    with pytest.raises(NoTokenizer, match=r"gated.*HF_TOKEN.*--tokenizer"):
        await template_of()
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert await template_of() == "first"


async def test_another_containers_cache_leads_to_that_revision(hub):
    assert await template_of(f"/elsewhere/models--someone--model/snapshots/{hub.commit}") == "first"
    assert hub.revisions == {hub.commit}


async def test_a_search_that_is_cancelled_as_it_ends_stays_cancelled(tmp_path):
    """Otherwise the retries would go on, and the process could not stop."""
    for turns in range(4):
        search = asyncio.create_task(template_of(str(tmp_path)))
        await asyncio.sleep(0)
        time.sleep(0.05)  # noqa: ASYNC251
        for _ in range(turns):
            await asyncio.sleep(0)
        if search.cancel():
            await asyncio.wait([search])
            assert search.cancelled()
        else:
            search.exception()


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("tokenizer.json", b'{"model": ', "it is damaged"),
        ("tokenizer.json", b"", "it is damaged"),
        ("tokenizer_config.json", b"[1]", "tokenizer_config.json beside it"),
        ("chat_template.jinja", b"\xff", "Cannot read"),
    ],
)
async def test_a_damaged_file_is_named(definition, tmp_path, name, content, problem):
    (tmp_path / "tokenizer.json").write_bytes(definition)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(NoTokenizer, match=f"{problem}.*--tokenizer"):
        await template_of(str(tmp_path))


def test_weights_are_not_read_as_a_tokenizer(tmp_path):
    (path := tmp_path / "model.safetensors").touch()
    os.truncate(path, 2**28)
    with pytest.raises(ValueError, match="too large"):
        read_codec(path)


@pytest.mark.parametrize(
    ("stated", "start", "expected"),
    [({}, SIZE - 1, SIZE - 1), ({"bos_token": None}, SIZE - 1, None), ({}, 1, None), ({}, None, None)],
)
async def test_the_start_token_may_come_from_the_models_config(definition, tmp_path, stated, start, expected):
    """Not where the tokenizer says that it has none, or where a default names an ordinary token."""
    (tmp_path / "tokenizer.json").write_bytes(definition)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(stated))
    (tmp_path / "config.json").write_text(json.dumps({"bos_token_id": start}))
    tokenizer, _ = await Tokenizer.load([str(tmp_path)])
    assert tokenizer.special_token("bos_token") == expected
