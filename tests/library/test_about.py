"""`/` in a real browser, `/openapi.json`, and the references that are made from the code."""

import math
import os
import re
import shutil

import jsonschema
import pytest
from openapi_spec_validator import validate
from playwright.sync_api import expect, sync_playwright

from logparity_proxy import app
from scripts.reference import DOCS, PAGES
from tests.support.choices import true_options
from tests.support.serving import ROOT, proxy_in_thread

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture(scope="module")
def guarded(bare):
    with proxy_in_thread(bare, api_key="secret") as proxy:
        yield proxy


@pytest.fixture
def page():
    if (chromium := shutil.which("chromium")) is None:
        assert "LOGPARITY_TESTS_NEED_BROWSER" not in os.environ
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_QUIET)
        expect.set_options(timeout=60_000)
        yield browser.new_page()
        browser.close()


def test_the_page_asks_for_the_key_and_shows_repairs_tokens_and_options(page, guarded, tiny):
    requested, crashes, url = [], [], str(guarded.base_url)
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", crashes.append)
    page.goto(url)
    expect(page.locator("#error")).to_contain_text("key is missing")
    page.get_by_label("needs an API key").fill("secret")
    page.get_by_role("button", name="Use it").click()
    expect(page.locator("#summary")).to_contain_text("logprobs that are not the model's own")

    page.locator("#prompt").fill("The cat <b>")
    page.get_by_role("button", name="Run").click()
    page.locator("#tokens button").nth(1).click()
    best = math.exp(tiny.logprobs(tiny.encode("The cat <b>"))[0].max())
    assert float(page.locator("#bars meter").first.get_attribute("value")) == pytest.approx(best, abs=1e-3)
    assert "".join(page.locator("#tokens button").all_text_contents()).startswith("The cat <b>")

    options = ["<img src=x onerror=alert(1)>", "food"]
    page.get_by_label("Options").fill("\n".join(options))
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#bars")).to_contain_text(options[0])
    shares = [math.exp(option.logprob) for option in true_options(tiny, "The cat <b>", options, "")[1]]
    shown = [float(bar.get_attribute("value")) for bar in page.locator("#bars meter").all()]
    assert shown == pytest.approx(sorted((share / sum(shares) for share in shares), reverse=True), abs=1e-3)

    page.get_by_label("Options").fill("")
    page.get_by_label("chat message").check()
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#tokens button").first).to_be_visible()
    assert (page.locator("main img, main b").count(), crashes) == (0, [])
    assert [other for other in requested if not other.startswith(url)] == []


def test_openapi_is_valid_and_each_example_is_answered_as_it_says(guarded):
    document = guarded.get("/openapi.json").json()
    validate(document)
    ours = {route.path for route in app._own_routes()} - {"/v1/embeddings", "/get_model_info", "/v1/models/{name:path}"}
    assert ours <= document["paths"].keys()
    for path, operations in document["paths"].items():
        ((method, operation),) = operations.items()
        body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
        if body:
            jsonschema.validate(body["example"], body["schema"])
        without_key = guarded.request(method, path, json=body.get("example"))
        assert without_key.status_code == (401 if operation["security"] else 200), path
        if operation["security"]:
            failure = operation["responses"]["default"]["content"]["application/json"]["schema"]
            jsonschema.validate(without_key.json(), failure | {"components": document["components"]})
        reply = guarded.request(method, path, json=body.get("example"), headers={"authorization": "Bearer secret"})
        ((kind, content),) = operation["responses"]["200"]["content"].items()
        assert (reply.status_code, reply.headers["content-type"].partition(";")[0]) == (200, kind), reply.text
        jsonschema.validate(reply.json() if kind == "application/json" else reply.text, content["schema"])


@pytest.mark.heavy
@pytest.mark.parametrize("name", PAGES)
def test_a_reference_is_what_the_code_says(name):
    assert (DOCS / name).read_text() == PAGES[name](), "run scripts/reference"


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for page in [*ROOT.glob("*.md"), *DOCS.rglob("*.md"), ROOT / "examples/README.md"]:
        for path, anchor in re.findall(r"\]\((?!http|\.\.\.)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
