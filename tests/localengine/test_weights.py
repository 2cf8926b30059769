"""New weights, loaded while the engine serves."""

import asyncio
import copy
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from logparity._server.settings import ServeSettings
from logparity_contract.caller import Caller
from logparity_contract.errors import ApiError, SetupError
from logparity_engine.loading import Limits, successor
from logparity_engine.tasks import Origin
from tests.localengine.support import engine_for, error_after, generated, tiny, together, tokens, true_logprobs
from tests.support.oracle import SMOL
from tests.support.serving import proxy_in_thread
from tests.support.wire import LEGACY

pytestmark = pytest.mark.model
UPDATE, SIZE = "/update_weights_from_disk", 49_152


def trained(model, seed=1):
    changed, random = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for weight in changed.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=random)
    return changed


def loading(model):
    return lambda old: successor(old, copy.deepcopy(model), Limits(cache_tokens=2000))


@pytest.mark.parametrize("kind", ["llama", "granite", "bloom"], ids=["fused", "batched", "plain"])
def test_tasks_before_an_update_end_on_the_old_weights_and_later_ones_have_the_new(kind):
    old, prompt = tiny(kind), tokens(70, 0)
    new, engine, callers = trained(old), engine_for(old, max_running=1), [Caller() for _ in range(3)]

    def ask(caller):
        return generated(
            engine, prompt, 12, options={"alternatives": 3, "origin": Origin(saw_weights=caller.saw_weights)}
        )

    *replies, _, after = together(ask(callers[0]), ask(callers[1]), engine.update(loading(new), "2"), ask(callers[2]))
    assert [caller.weights for caller in callers] == ["default", "default", "2"]
    assert max(error_after(old, prompt, entries, 3) for entries in replies) <= 1e-4
    assert error_after(new, prompt, after, 3) <= 1e-4
    assert error_after(old, prompt, after, 3) > 0.1

    with pytest.raises(ApiError, match="weights changed"):
        together(ask(callers[0]))


def test_updated_weights_have_the_bits_of_an_engine_that_began_with_them():
    new, ids = trained(tiny()), tokens(40, 0)
    engine = engine_for(tiny())
    together(engine.score(ids, 1, 3), engine.update(loading(new), "2"))
    assert asyncio.run(engine.score(ids, 1, 3)) == asyncio.run(engine_for(new).score(ids, 1, 3))


@pytest.fixture(scope="module")
def models():
    first = tiny(vocab_size=SIZE)
    return {"default": first, "one": trained(first, 1), "two": trained(first, 2)}


@pytest.fixture(scope="module")
def checkpoints(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("run") / "checkpoints"
    for name, model in models.items():
        model.save_pretrained(root / name)
    for name in ("default", "one"):
        transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(root / name)
    return root


@pytest.fixture(scope="module")
def proxy(checkpoints):
    settings = {"checkpoints": checkpoints, "return_weight_version": True, "cache_tokens": 2000}
    with proxy_in_thread(model=str(checkpoints / "default"), device="cpu", **settings) as client:
        yield client


def version_if_right(proxy, models, **fields):
    """None for a reply that failed because it met two."""
    asked = {"prompt": [5, 6], "max_tokens": 8, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
    reply = proxy.post(LEGACY, json=asked | fields).json()
    if "error" in reply:
        assert reply["error"]["code"] == "weights_changed"
        return None
    for choice in reply["choices"]:
        ids, model = choice["token_ids"], models[reply["weight_version"].partition("/")[0]]
        truth = true_logprobs(model, [5, 6, *ids])[range(1, len(ids) + 1), ids]
        assert choice["logprobs"]["token_logprobs"][-len(ids) :] == pytest.approx(truth.tolist(), abs=1e-4)
    return reply["weight_version"]


def test_under_traffic_each_reply_has_the_values_of_the_version_that_it_names(proxy, models, checkpoints):
    over, forms = threading.Event(), [{}, {"n": 3}, {"echo": True, "n": 2}]

    def keep_asking(fields):
        seen = []
        while not over.is_set():
            seen.append(version_if_right(proxy, models, **fields))
        return seen

    with ThreadPoolExecutor(len(forms)) as pool:
        traffic = [pool.submit(keep_asking, fields) for fields in forms]
        try:
            for step, path in enumerate(["one", "two", checkpoints / "one"]):
                version = f"{str(path)[-3:]}/{step}"
                reply = proxy.post(UPDATE, json={"model_path": str(path), "weight_version": version}).json()
                assert (reply["success"], version_if_right(proxy, models)) == (True, version)
        finally:
            over.set()
    assert len({version for asker in traffic for version in asker.result() if version}) > 1


def test_a_checkpoint_that_is_overwritten_after_its_loading_changes_nothing(proxy, models, checkpoints):
    models["two"].save_pretrained(checkpoints / "latest")
    assert proxy.post(UPDATE, json={"model_path": "latest", "weight_version": "two/latest"}).is_success
    with (checkpoints / "latest/model.safetensors").open("r+b") as file:
        file.write((checkpoints / "one/model.safetensors").read_bytes())
    assert version_if_right(proxy, models) == "two/latest"


def with_weights(change):
    def spoil(folder):
        weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
        change(weights)
        save_file(weights, folder / "model.safetensors")

    return spoil


def with_another_template(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")


def with_another_vocabulary(folder):
    definition = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = definition["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(definition))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (with_weights(lambda weights: weights.pop("model.norm.weight")), "no weights for model.norm.weight"),
        (with_weights(lambda weights: weights["model.norm.weight"].fill_(torch.nan)), "not finite"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"\0" * 100), "Cannot load"),
        (lambda folder: (folder / "config.json").unlink(), "Cannot load"),
        (lambda folder: tiny(vocab_size=SIZE, num_hidden_layers=3).save_pretrained(folder), "other shapes"),
        (lambda folder: tiny(vocab_size=SIZE + 1).save_pretrained(folder), "another size"),
        (with_another_template, "another tokenizer or chat template"),
        (with_another_vocabulary, "another tokenizer or chat template"),
    ],
)
def test_a_bad_checkpoint_is_named_and_the_old_weights_stay(proxy, models, checkpoints, tmp_path, spoil, cause):
    before = version_if_right(proxy, models)
    spoil(shutil.copytree(checkpoints / "one", checkpoints / tmp_path.name))
    error = proxy.post(UPDATE, json={"model_path": tmp_path.name}).json()["error"]
    assert (error["param"], cause in error["message"]) == ("model_path", True), error
    assert version_if_right(proxy, models) == before


@pytest.mark.parametrize("path", ["../outside", "link", "absent", SMOL, "a\0b", "a" * 4000], ids=lambda path: path[:12])
def test_only_folders_inside_the_option_are_read(proxy, checkpoints, path):
    if not (outside := checkpoints.parent / "outside").exists():
        (checkpoints / "link").symlink_to(shutil.copytree(checkpoints / "one", outside))
    assert "no folder inside --checkpoints" in proxy.post(UPDATE, json={"model_path": path}).json()["error"]["message"]


def test_new_weights_need_a_new_version(proxy, models):
    asked = {"model_path": "one", "weight_version": version_if_right(proxy, models)}
    assert proxy.post(UPDATE, json=asked).json()["error"]["param"] == "weight_version"


def test_without_the_option_there_is_no_such_route(checkpoints):
    with proxy_in_thread(model=str(checkpoints / "default"), device="cpu", cache_tokens=100) as client:
        assert client.post(UPDATE, json={"model_path": str(checkpoints / "one")}).status_code == 404
    with pytest.raises(SetupError, match="for the bundled engine"):
        ServeSettings.load(checkpoints=checkpoints, upstream="http://127.0.0.1:1")
