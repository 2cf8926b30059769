"""Trains a small model with TRL's GRPO on an agent's trajectories. It needs `trl`, and a proxy with the engine:

mkdir checkpoints
logparity serve --engine MODEL --preset rl --trajectories runs.db --checkpoints checkpoints
python examples/train.py http://localhost:8080 MODEL checkpoints
"""

import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import httpx
import openai
import torch
import trl

import logparity

url, model, checkpoints = sys.argv[1:]
client = logparity.Client(url)
run = uuid.uuid4().hex[:8]
TEMPERATURE = 0.9
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "Weather now", "parameters": CITY}}]


def agent(base_url, question):
    """It knows nothing of training."""
    api, messages = openai.OpenAI(base_url=base_url, api_key="none"), [{"role": "user", "content": question}]
    for _ in range(3):
        asked = {"messages": messages, "tools": TOOLS, "temperature": TEMPERATURE, "max_tokens": 80}
        message = api.chat.completions.create(model=model, **asked).choices[0].message
        if not message.tool_calls:
            break
        messages += [message, *({"role": "tool", "tool_call_id": c.id, "content": "sunny"} for c in message.tool_calls)]
    return message.content or ""


def episode(question):
    name = uuid.uuid4().hex
    answer = agent(client.start_trajectory(name, history="sampled"), question)
    return client.finish_trajectory(name, reward=("sunny" in answer.lower()) - len(answer) / 100)


def rollouts(prompts, trainer):
    """The engine gets the trainer's weights, and then the agents run."""
    version = f"{run}-{trainer.state.global_step}"
    trainer.save_model(Path(checkpoints, version))
    update = {"model_path": version, "weight_version": version}
    httpx.post(f"{url}/update_weights_from_disk", json=update, timeout=600).raise_for_status()
    with ThreadPoolExecutor() as threads:
        trajectories = list(threads.map(episode, prompts))
    assert all(sample["weight_versions"] == [version] for one in trajectories for sample in one.samples)
    return logparity.for_trl(trajectories, temperature=TEMPERATURE)


def reward(reward, **_):
    return reward


class Trainer(trl.GRPOTrainer):
    """Prints how far the trainer's own probabilities are from the sampler's, before each update."""

    def training_step(self, model, *arguments):
        self.gap = 0.0
        loss = super().training_step(model, *arguments)
        print(f"step {self.state.global_step}: the importance ratio is 1 within {self.gap:.1e}")
        return loss

    def compute_loss(self, model, inputs, **options):
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
        attention = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1)
        with torch.no_grad():
            own, *_ = self._get_per_token_logps_and_entropies(model, ids, attention, inputs["completion_ids"].size(1))
        ratios = (own - inputs["sampling_per_token_logps"]).exp()
        self.gap = (ratios[(inputs["completion_mask"] * inputs["tool_mask"]).bool()] - 1).abs().max().item()
        return super().compute_loss(model, inputs, **options)


settings = trl.GRPOConfig(
    output_dir=str(Path(checkpoints, run)),
    max_steps=4,
    per_device_train_batch_size=8,
    num_generations=8,
    temperature=TEMPERATURE,
    learning_rate=1e-4,
    bf16=False,  # as the engine runs by default
    model_init_kwargs={"dtype": torch.float32},
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
questions = datasets.Dataset.from_dict({"prompt": ["What is the weather in Paris?"] * 4})
Trainer(model, reward_funcs=reward, args=settings, train_dataset=questions, rollout_func=rollouts).train()
