"""`python -m tests.zoo.training NAME OUT`: trains one of the zoo's models, in about a minute.

OUT becomes a Hugging Face folder that also holds `model.gguf` (float32) and a `Modelfile` for Ollama.
"""

import random
import sys
from pathlib import Path

import gguf
import torch
import transformers

from tests.zoo.families import FAMILIES, Family

STEPS, BATCH = 400, 8


def fit(model, rows, loss_of, rng, *, rate=4e-3, length=len):
    """One pass over the rows. A step takes two half batches, each of like lengths, so that there is little padding."""
    steps, rows = len(rows) // BATCH, sorted(rows, key=length)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps, cycle_momentum=False)
    batches = [rows[at : at + BATCH // 2] for at in range(0, len(rows), BATCH // 2)]
    rng.shuffle(batches)
    for step in range(steps):
        for batch in batches[2 * step : 2 * step + 2]:
            loss_of(batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def train(family: Family) -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    rng = random.Random(0)
    model = transformers.AutoModelForCausalLM.from_config(family.config)

    def loss_of(batch):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in batch], True, -100)
        logits = model(ids[:, :-1].clamp(min=0)).logits.flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten(), label_smoothing=0.02)

    texts = [family.example(rng) for _ in range(STEPS * BATCH)]
    fit(model, family.tokenizer(texts, add_special_tokens=False).input_ids, loss_of, rng)
    return model


def write_gguf(model, tokenizer, write_vocabulary, path: Path) -> None:
    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)
    write_vocabulary(writer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            # ggml's llama rotates neighbouring pairs, where transformers rotates the halves of a head.
            weight = weight.view(-1, 2, config.head_dim // 2, config.hidden_size).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def build(name: str, out: Path) -> None:
    torch.set_num_threads(1)
    out.mkdir(parents=True)
    family = FAMILIES[name](out)
    model = train(family)
    model.generation_config.update(**family.generation)
    model.save_pretrained(out)
    family.tokenizer.save_pretrained(out)
    write_gguf(model, family.tokenizer, family.write_vocabulary, out / "model.gguf")
    (out / "Modelfile").write_text(f"FROM ./model.gguf\n{family.modelfile}PARAMETER num_thread 1\n")


if __name__ == "__main__":
    build(sys.argv[1], Path(sys.argv[2]))
