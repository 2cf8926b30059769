"""Tiny random vision models through the proxy. Every value is held against one whole pass of transformers."""

import io
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
import transformers
from PIL import Image

from logparity_contract.errors import SetupError
from logparity_engine import data_urls
from logparity_engine.processing import load_processor
from tests.sidecar.probing import metric
from tests.support.choices import assert_right, true_options
from tests.support.decisions import REFUND, askings
from tests.support.judge import violations
from tests.support.pictures import SeeingOracle, asking, drawn, url_of
from tests.support.serving import proxy_in_thread, wait_until

pytestmark = pytest.mark.model
RED, BLUE = url_of(drawn("red")), url_of(drawn("blue"))
_SPECIAL = ["<|start|>", "<|end|>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION = _LAYERS | {"image_size": 32, "patch_size": 8, "initializer_range": 0.4}


def _tokenizer(**options):
    trained = tokenizers.ByteLevelBPETokenizer()
    corpus = ["What colour is it? It is red, dark blue or green. user assistant"] * 2
    trained.train_from_iterator(corpus, vocab_size=300, special_tokens=_SPECIAL, show_progress=False)
    core = tokenizers.Tokenizer.from_str(trained.to_str())
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", chat_template=_TEMPLATE, **options
    )


def _idefics(tokenizer, text):
    tiles = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}, "do_image_splitting": False}
    images = transformers.Idefics3ImageProcessorPil(**tiles)
    config = transformers.Idefics3Config(text_config=text, vision_config=_VISION, scale_factor=2, image_token_id=2)
    config.pad_token_id = None
    return config, transformers.Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=_TEMPLATE)


def _llava(tokenizer, text):
    """An image has 324 tokens, more than the plain path reads in one pass."""
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 72}, crop_size={"height": 72, "width": 72})
    vision = transformers.CLIPVisionConfig(**_VISION | {"image_size": 72, "patch_size": 4})
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(images, tokenizer, patch_size=4, chat_template=_TEMPLATE, **options)
    return transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_index=2), processor


def _gemma(tokenizer, text):
    """An image's tokens all see each other, for which the model must be told which they are."""
    names = {"boi_token": "<image>", "image_token": "<global-img>", "eoi_token": "<fake_token_around_image>"}
    tokenizer = _tokenizer(extra_special_tokens=names)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    sizes = {name: getattr(text, name) for name in (*_LAYERS, "vocab_size", "initializer_range", "eos_token_id")}
    text = transformers.Gemma3TextConfig(**sizes, num_key_value_heads=2, head_dim=16)
    config = transformers.Gemma3Config(
        text_config=text, vision_config=_VISION, mm_tokens_per_image=4, image_token_index=4
    )
    return config, transformers.Gemma3Processor(images, tokenizer, chat_template=_TEMPLATE, image_seq_length=4)


@pytest.fixture(scope="module", params=[_idefics, _llava, _gemma], ids=["idefics3", "llava", "gemma3"])
def seeing(request, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("vision"), _tokenizer()
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 1024, "initializer_range": 0.4}
    config, processor = request.param(tokenizer, transformers.LlamaConfig(**_LAYERS, **sizes, eos_token_id=1))
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if "projector" in name and not weight.any():  # Gemma's starts at zero, and would hide the picture
            torch.nn.init.normal_(weight)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return SeeingOracle(str(folder))


@pytest.fixture(scope="module")
def proxy(seeing):
    with proxy_in_thread(model=seeing.name, device="cpu", images=True) as client:
        yield client


def chat(*urls, **fields):
    """The truth has no place for a placeholder that the model writes itself."""
    usual = {
        "logprobs": True,
        "top_logprobs": 3,
        "temperature": 0,
        "max_tokens": 6,
        "logit_bias": {"2": -100, "4": -100},
    }
    return usual | {"messages": asking("What colour is it?", *urls)} | fields


@pytest.mark.parametrize(
    "request_",
    [
        chat(RED),
        chat(RED, BLUE, stream=True),
        chat(),
        chat(RED, prompt_logprobs=2, return_token_ids=True),
        chat(BLUE, n=2, temperature=0.7, seed=1, logprobs_mode="temperature"),
        chat(BLUE, logprob_token_ids=[10, 20]),
    ],
)
def test_chat_is_right(proxy, seeing, request_):
    response = proxy.post("/v1/chat/completions", json=request_)
    assert response.status_code == 200, response.text
    assert violations(seeing.look(request_), request_, response.text) == {}


def test_requests_with_the_same_ids_and_other_pictures_share_nothing(proxy, seeing):
    requests = [chat(url) for url in (RED, BLUE, RED, BLUE)]
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda body: proxy.post("/v1/chat/completions", json=body).text, requests))
    assert [violations(seeing.look(body), body, reply) for body, reply in zip(requests, replies, strict=True)] == [
        {}
    ] * 4
    assert "V1" in violations(seeing.look(requests[1]), requests[1], replies[0])  # the picture does matter


@pytest.mark.parametrize("begun", [[], [{"role": "assistant", "content": "It is "}]])
@pytest.mark.parametrize("url", [RED, BLUE], ids=["red", "blue"])
def test_choices_are_right(proxy, seeing, url, begun):
    request = {"messages": [*asking("What colour is it?", url), *begun], "options": ["red", "dark blue", "dark red"]}
    assert_right(seeing.look(request), request, proxy.post("/v1/choices", json=request).json())


def test_a_baseline_prompt_is_read_without_the_picture(proxy):
    asked = {"options": ["red", "green"]}
    seen = {"messages": asking("What colour is it?", RED)}
    shown, alone, both = (
        proxy.post("/v1/choices", json=asked | fields).json()["options"]
        for fields in (seen, {"prompt": "It is "}, seen | {"normalize": "unconditional", "baseline_prompt": "It is "})
    )
    gains = torch.tensor([one["logprob"] - other["logprob"] for one, other in zip(shown, alone, strict=True)])
    assert [option["probability"] for option in both] == pytest.approx(gains.softmax(0).tolist(), abs=1e-5)


def test_no_audit_reads_ids_without_their_picture(seeing):
    with proxy_in_thread(model=seeing.name, device="cpu", images=True, audit_rate=1) as proxy:
        proxy.post("/v1/choices", json={"messages": asking("a", RED), "options": ["red", "green"]}).raise_for_status()
        for request in (chat(RED), chat()):
            proxy.post("/v1/chat/completions", json=request).raise_for_status()
        wait_until(lambda: metric(proxy, "audits_total", outcome="agreed"))
        counts = [metric(proxy, "audits_total", outcome=outcome) for outcome in ("agreed", "differed", "unanswered")]
        assert counts == [1, 0, 0]


def test_tokenize_gives_the_ids_that_the_model_reads(proxy, seeing):
    request = {"messages": asking("What colour is it?", RED, BLUE)}
    assert proxy.post("/tokenize", json=request).json()["tokens"] == seeing.look(request).encode_chat(request)


def _blank(width, height, form="PNG"):
    file = io.BytesIO()
    Image.new("1", (width, height)).save(file, form)
    return url_of(file.getvalue())


BAD_MESSAGES = {
    "fetches nothing": lambda: asking("a", "http://pictures.invalid/cat.png"),
    "send the image as data:": lambda: asking("a", "file:///cat.png"),
    "is not base64": lambda: asking("a", "data:image/png;base64,?"),
    "is not an image": lambda: asking("a", url_of(b"text")),
    "one of the formats": lambda: asking("a", _blank(8, 8, "TIFF")),
    "is damaged": lambda: asking("a", url_of(drawn("red")[:100])),
    "40,000,000 pixels": lambda: asking("a", _blank(5000, 5000), _blank(5000, 5000)),
    "scale the images down": lambda: asking("a", _blank(14_000, 14_000)),
    "limit of 20 MiB": lambda: asking("a", url_of(bytes(data_urls.MAX_BYTES + 3))),
    "at most 16": lambda: asking("a", *[RED] * 17),
    "an image's placeholder": lambda: asking("<image>", RED),
    "image_url.url": lambda: [{"role": "user", "content": [{"type": "image_url", "image_url": RED}]}],
    "input_audio": lambda: [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}],
}


@pytest.mark.parametrize("said", BAD_MESSAGES)
def test_bad_images_are_refused_by_their_fault(proxy, said):
    messages = BAD_MESSAGES[said]()
    for path, fields in {"/v1/chat/completions": {}, "/v1/choices": {"options": ["a"]}, "/tokenize": {}}.items():
        response = proxy.post(path, json={"messages": messages} | fields)
        assert (response.status_code, said in response.json()["error"]["message"]) == (400, True), response.text


def test_options_cannot_continue_a_picture(proxy):
    messages = [asking("a", RED)[0] | {"role": "assistant"}]
    assert "only text" in proxy.post("/v1/choices", json={"messages": messages, "options": ["a"]}).text


def test_a_photo_is_turned_upright():
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6  # taken with the camera on its side
    Image.new("RGB", (40, 20)).save(file, "JPEG", exif=exif)
    (image,) = data_urls.read_images([("part", asking("a", url_of(file.getvalue()))[0]["content"][0])])
    assert image.size == (20, 40)


def test_a_model_that_can_be_batched_for_text_reads_images_only_if_asked(tmp_path):
    transformers.Gemma3Config().save_pretrained(tmp_path / "both")
    assert load_processor(str(tmp_path / "both"), is_wanted=False) is None
    with pytest.raises(SetupError, match="Cannot load the image processor"):
        load_processor(str(tmp_path / "both"), is_wanted=True)
    transformers.LlamaConfig().save_pretrained(tmp_path / "text")
    with pytest.raises(SetupError, match="leave out --images"):
        load_processor(str(tmp_path / "text"), is_wanted=True)


@pytest.mark.parametrize("url", [RED, BLUE], ids=["red", "blue"])
def test_a_decision_is_about_its_picture(seeing, proxy, url):
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "It is red"}]
    reply = proxy.post("/v1/decisions", json={"input": [{"role": "user", "content": parts}], "questions": [REFUND]})
    ((text, labels, _),) = askings("It is red", REFUND)
    request = {"messages": asking(text, url)}
    yes, no = (math.exp(one.logprob) for one in true_options(seeing.look(request), seeing.render(request), labels)[1])
    (answer,) = reply.json()["answers"]
    assert (answer["probability"], answer["label_mass"]) == pytest.approx((yes / (yes + no), yes + no), rel=1e-3, abs=0)
