"""Trains one model from one seed with turnout, then with the stock experts or recipes, and reports each."""

import gc
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from turnout.demo import models
from turnout.demo.models import Model, Setup
from turnout.demo.plots import save_plot
from turnout.demo.text import Corpus
from turnout.demo.training import Run, expert_load, train

_AGREEMENT = 0.02
_AGREEMENT_IN_4_BITS = 0.05


def _load(setup: Setup, device: torch.device, seed: int, implementation: str | None) -> Model:
    gc.collect()  # The model of the run before.
    torch.manual_seed(seed)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return setup.load(dtype=dtype, experts_implementation=implementation).to(device)


def _sample(model: Model, setup: Setup, corpus: Corpus) -> str:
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


def _print_summary(runs: dict[str, Run]) -> None:
    def row(label: str, cells: list[str]) -> None:
        print(f"{label:>14}" + "".join(f"{cell:>16}" for cell in cells))

    print("\nHeld-out loss")
    row("step", list(runs))
    for step in runs["turnout"].held_out_loss:
        row(str(step), [f"{run.held_out_loss[step]:.4f}" for run in runs.values()])
    row("tokens/s", [f"{run.tokens_per_second:,.0f}" for run in runs.values()])
    print()
    baseline, whose = (
        ("stock", "the stock experts'") if "stock" in runs else ("turnout", "unquantized turnout's")
    )
    for name, run in runs.items():
        if name != baseline:
            gap = run.final_loss / runs[baseline].final_loss - 1
            bound = _AGREEMENT_IN_4_BITS if name == "nvfp4" else _AGREEMENT
            verdict = "within" if abs(gap) <= bound else "outside"
            print(f"{name}: the final loss is {gap:+.2%} from {whose}, {verdict} {bound:.0%}.")
    if baseline == "stock":
        speed = runs["turnout"].tokens_per_second / runs["stock"].tokens_per_second
        print(f"The whole model trains at {speed:.2f} times the stock speed.")


def compare(
    text: str,
    *,
    checkpoint: str | None,
    device: str | None,
    steps: int | None,
    seed: int,
    frozen_control: bool,
    recipes: Sequence[str],
    plot: Path,
) -> dict[str, Run]:
    """Run the demo. The arguments are those of the command line."""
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

    model = _load(setup, place, seed, "turnout")
    models.experts_modules(model)  # Refuses a model that turnout would take no part in.
    print("\nWith turnout:", flush=True)
    runs = {"turnout": train(model, setup, corpus, seed)}
    load, sample = expert_load(model, setup, corpus), _sample(model, setup, corpus)
    del model

    for name in dict.fromkeys(recipes) or ["stock"]:
        model = _load(setup, place, seed, f"turnout_{name}" if recipes else None)
        stock = model.get_experts_implementation()[""]
        experts = f"the {name} recipe" if recipes else f"the stock experts ({stock})"
        print(f"\nWith {experts}:", flush=True)
        runs[name] = train(model, setup, corpus, seed)
        del model

    if frozen_control:
        model = _load(setup, place, seed, "turnout")
        for module in models.experts_modules(model):
            module.requires_grad_(False)
        print("\nAs a control, with frozen experts:", flush=True)
        runs["frozen experts"] = train(model, setup, corpus, seed)

    _print_summary(runs)
    print(
        f"\nA sample through turnout, after [its prompt]:\n{textwrap.indent(textwrap.fill(sample, 90), '  ')}"
    )
    save_plot(runs, load, plot)
    print(f"\nThe plot of loss and expert load is {plot.resolve()}")
    return runs
