"""Pictures that the tests draw, and the truth about a vision model. It shares no code with the product."""

import base64
import io
from functools import cached_property

import torch
import transformers
from PIL import Image, ImageDraw

from tests.support.oracle import Oracle


def drawn(colour, side=64, form="PNG"):
    """The file of a disc on white."""
    image, file = Image.new("RGB", (side, side), "white"), io.BytesIO()
    ImageDraw.Draw(image).ellipse((side // 8, side // 8, side * 7 // 8, side * 7 // 8), fill=colour)
    image.save(file, form)
    return file.getvalue()


def url_of(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def asking(text, *urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


class SeeingOracle(Oracle):
    """Reads every prompt in one pass, with the pictures of the request that it was last told to `look` at."""

    def __init__(self, name):
        super().__init__(name)
        self.processor = transformers.AutoProcessor.from_pretrained(name)
        self._images = []

    @cached_property
    def model(self):
        return transformers.AutoModelForImageTextToText.from_pretrained(self.name, dtype=torch.float32).eval()

    def look(self, request):
        parts = [part for message in request["messages"] for part in message["content"] if "image_url" in part]
        files = [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in parts]
        self._images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        self._logits.cache_clear()
        return self

    def render(self, request):
        """With as many placeholders as the model has tokens for each picture."""
        messages = [message | {"content": _typed(message["content"])} for message in request["messages"]]
        text = super().render(request | {"messages": messages})
        return self.tokenizer.decode(self._processed(text)["input_ids"][0]) if self._images else text

    def _processed(self, text):
        return self.processor(text=[text], images=[self._images], add_special_tokens=False, return_tensors="pt")

    def pixels(self):
        found = self._processed("<image>" * len(self._images)) if self._images else {}
        return {name: value for name, value in found.items() if name.startswith("pixel")}

    @torch.inference_mode(False)
    def _forward(self, ids):
        tokens, given = torch.tensor([ids]), self.pixels()
        if given and self.model.config.model_type == "gemma3":
            given["token_type_ids"] = (tokens == self.model.config.image_token_id).long()
        with torch.no_grad():
            return self.model(tokens, **given).logits[0]


def _typed(content):
    if isinstance(content, str):
        return content
    return [{"type": "image"} if part["type"] == "image_url" else part for part in content]
