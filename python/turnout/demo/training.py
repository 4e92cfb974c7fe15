"""One training run, and what it records."""

import math
import textwrap
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from turnout.demo import models
from turnout.demo.models import Model, Setup
from turnout.demo.text import Corpus, Tokens
from turnout.torch import _private

_REPORTS = 10


@dataclass
class Run:
    held_out_loss: dict[int, float] = field(default_factory=dict)  # By the steps taken.
    training_loss: list[float] = field(default_factory=list)
    tokens_per_second: float = math.nan

    @property
    def final_loss(self) -> float:
        return self.held_out_loss[max(self.held_out_loss)]


class Trainer:
    """Steps an optimizer on float32 copies of the weights, where the model's own are narrower."""

    def __init__(self, model: Model, setup: Setup) -> None:
        self.model, self.setup = model, setup
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.masters = [parameter.detach().float() for parameter in self.parameters]
        self.optimizer = setup.optimizer(self.masters)
        warm_up = math.ceil(setup.steps / 10)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / warm_up, 1 - step / setup.steps)
        )

    def step(self, batch: Tensor) -> Tensor:
        balanced = {"output_router_logits": True} if self.setup.balance_coefficient else {}
        output = self.model.train()(input_ids=batch[:, :-1], use_cache=False, **balanced)
        loss = _next_token_loss(output.logits, batch)
        (loss + self.setup.balance_coefficient * output.aux_loss if balanced else loss).backward()
        for parameter, master in zip(self.parameters, self.masters, strict=True):
            master.grad, parameter.grad = None if parameter.grad is None else parameter.grad.float(), None
        nn.utils.clip_grad_norm_(self.masters, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        with torch.no_grad():
            _private.foreach_copy_(self.parameters, self.masters)
        return loss.detach()


def prepare(
    text: str, checkpoint: str | None, device: str | None, steps: int | None, seed: int
) -> tuple[torch.device, Setup, Corpus]:
    """Checks the command line's arguments, and says what is to be trained on what."""
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda: PyTorch sees no GPU")
    if not 0 <= seed < 2**63:
        raise ValueError(f"--seed must be between 0 and 2**63 - 1, got {seed}")
    place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    setup = models.pretrained(checkpoint, place) if checkpoint else models.from_scratch(place)
    setup = replace(setup, steps=steps or setup.steps)
    corpus = Corpus.split(setup.tokenizer.encode(text), setup.context)
    hardware = (
        torch.cuda.get_device_name() if place.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    )
    print(f"Training {setup.name} on {hardware}.")
    print(f"{len(corpus.training):,} tokens to train on, {len(corpus.held_out):,} held out.")
    return place, setup, corpus


def _next_token_loss(logits: Tensor, batch: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())


def _held_out_batches(model: Model, setup: Setup, corpus: Corpus) -> Iterator[Tensor]:
    held_out = torch.from_numpy(corpus.held_out_batch(setup.held_out_sequences)).to(model.device)
    yield from held_out.split(4 * setup.sequences)


@torch.no_grad()
def held_out_loss(model: Model, setup: Setup, corpus: Corpus) -> float:
    total, sequences = 0.0, 0
    for batch in _held_out_batches(model, setup, corpus):
        logits = model.eval()(input_ids=batch[:, :-1], use_cache=False).logits
        total += len(batch) * float(_next_token_loss(logits, batch))
        sequences += len(batch)
    return total / sequences


def train(model: Model, setup: Setup, corpus: Corpus, seed: int) -> Run:
    """Train in ten stretches, and after each print the losses and the speed."""
    trainer, random = Trainer(model, setup), np.random.default_rng(seed)
    run = Run({0: held_out_loss(model, setup, corpus)})
    speeds = []
    for steps in np.array_split(range(setup.steps), min(_REPORTS, setup.steps)):
        batches = np.stack([corpus.training_batch(setup.sequences, random) for _ in steps])
        on_device = torch.from_numpy(batches).to(model.device)
        began = time.perf_counter()
        losses = torch.stack([trainer.step(batch) for batch in on_device]).tolist()
        speeds.append(len(steps) * setup.sequences * setup.context / (time.perf_counter() - began))
        run.training_loss += losses
        run.held_out_loss[len(run.training_loss)] = held_out_loss(model, setup, corpus)
        print(
            f"  step {len(run.training_loss):4}/{setup.steps}   loss {np.mean(losses):.4f}"
            f"   held-out {run.final_loss:.4f}   {speeds[-1]:9,.0f} tokens/s",
            flush=True,
        )
    run.tokens_per_second = float(np.median(speeds))
    return run


def expert_load(model: Model, setup: Setup, corpus: Corpus) -> Tokens:
    """[layers, experts]: the slots that each expert gets on the held-out text."""
    choices: dict[nn.Module, list[Tensor]] = {module: [] for module in models.experts_modules(model)}

    def record(module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        choices[module].extend(t.flatten() for t in tensors if not t.is_floating_point())

    with ExitStack() as hooks:
        for module in choices:
            hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        held_out_loss(model, setup, corpus)
    experts = max(len(next(module.parameters())) for module in choices)
    counts = [torch.cat(ids).bincount(minlength=experts)[:experts] for ids in choices.values() if ids]
    return torch.stack(counts).cpu().numpy()


def sample(model: Model, setup: Setup, corpus: Corpus) -> str:
    """The model's continuation of the start of the held-out text."""
    tokens = torch.from_numpy(corpus.held_out[:16]).to(model.device)
    stride = min(setup.context // 2, 64)  # In stretches, so as to stay within the context that it trained on.
    for _ in range(128 // stride):
        prompt = tokens[None, -stride:]
        longer = model.eval().generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=stride,
            do_sample=True,
            temperature=0.6,
        )
        tokens = torch.cat([tokens, longer[0, prompt.shape[1] :]])
    start, continuation = (setup.tokenizer.decode(part.tolist()) for part in (tokens[:16], tokens[16:]))
    return "".join(c if c.isprintable() else " " for c in f"[{start}]{continuation}")


def print_sample(text: str) -> None:
    print(
        f"\nA sample through turnout, after [its prompt]:\n{textwrap.indent(textwrap.fill(text, 90), '  ')}"
    )
