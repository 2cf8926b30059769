"""Float32 transformers for a family's model."""

import torch

from tests.zoo.oracle import ZooOracle


class Rows:
    """Logits, computed only for the rows that are read: a prompt's would be 200,000 wide and hundreds long."""

    def __init__(self, hidden, head):
        self.hidden, self.head = hidden, head

    def __getitem__(self, rows):
        with torch.no_grad():
            return self.head(self.hidden[rows])

    def log_softmax(self, axis):
        return Rows(self.hidden, lambda hidden: self.head(hidden).log_softmax(axis))


class FamilyOracle(ZooOracle):
    def __init__(self, folder, family):
        super().__init__(folder)
        self.family, self.is_sentencepiece = family, family.vocabulary == "gemma-4"

    def encode_rendered(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def text(self, ids):
        return b"".join(self.pieces[token] for token in ids).decode(errors="replace")

    def _forward(self, ids):
        with torch.no_grad():
            return Rows(self.model.model(torch.tensor([ids]), use_cache=False).last_hidden_state[0], self.model.lm_head)
