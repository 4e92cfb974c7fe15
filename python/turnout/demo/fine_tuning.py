"""Trains a LoRA adapter on a released checkpoint's experts, and saves it."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import turnout.peft  # noqa: F401
from turnout.demo import models
from turnout.demo.models import Model
from turnout.demo.plots import save_plot
from turnout.demo.training import Run, expert_load, prepare, print_sample, sample, train
from turnout.hf import TurnoutConfig


def _load(checkpoint: str, format: str | None, device: torch.device) -> Model:
    """Experts that are stored quantized stay so."""
    # A quantization_config of None would take the place of the checkpoint's own.
    options = {"quantization_config": TurnoutConfig(format)} if format else {}
    return transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint,
        dtype=models.dtype_on(device),
        device_map={"": device},
        experts_implementation="turnout_packed",
        **options,
    )


def _with_adapter(model: Model, rank: int) -> Model:
    experts = models.experts_modules(model)
    names = {path.rpartition(".")[2] for path, module in model.named_modules() if module in experts}
    up = "gate_up_proj" if getattr(experts[0], "has_gate", True) else "up_proj"
    targets = [f"{name}.{weight}" for name in sorted(names) for weight in (up, "down_proj")]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=rank, target_modules=[], target_parameters=targets
    )
    adapted: Any = peft.get_peft_model(model, config)
    stored = sum(p.nbytes for module in experts for p in module.parameters())
    trained = sum(p.numel() for p in adapted.parameters() if p.requires_grad)
    print(f"The frozen experts take {stored / 1e9:.2f} GB. Their adapter has {trained:,} parameters.")
    return adapted


def fine_tune(
    text: str,
    *,
    checkpoint: str,
    rank: int,
    format: str | None,
    adapter: Path,
    device: str | None,
    steps: int | None,
    seed: int,
    plot: Path,
) -> Run:
    """Run the demo. The arguments are those of the command line."""
    if adapter.exists() and (not adapter.is_dir() or any(adapter.iterdir())):
        raise ValueError(f"{adapter} exists already. Name a new or empty folder with --adapter")
    place, setup, corpus = prepare(text, checkpoint, device, steps, seed)
    adapter.mkdir(parents=True, exist_ok=True)  # Fails now, if it is going to, and not after the training.
    optimizer = partial(torch.optim.AdamW, lr=1e-3, weight_decay=0.0, fused=True)
    setup = replace(setup, optimizer=optimizer, sequences=min(setup.sequences, 4))

    torch.manual_seed(seed)
    model = _load(checkpoint, format, place)
    if place.type == "cuda":
        model.gradient_checkpointing_enable()
    model = _with_adapter(model, rank)
    print(f"\nWith LoRA of rank {rank}:", flush=True)
    run = train(model, setup, corpus, seed)
    model.save_pretrained(adapter)

    print(f"\nThe held-out loss went from {run.held_out_loss[0]:.4f} to {run.final_loss:.4f}.")
    print(f"The adapter is in {adapter.resolve()}")
    print_sample(sample(model, setup, corpus))
    save_plot({"LoRA": run}, expert_load(model, setup, corpus), plot)
    return run
