"""Trains one model from one seed with turnout, then with the stock experts or recipes, and reports each."""

import gc
from collections.abc import Sequence
from pathlib import Path

import torch

from turnout.demo import models
from turnout.demo.models import Model, Setup
from turnout.demo.plots import save_plot
from turnout.demo.training import Run, expert_load, prepare, print_sample, sample, train

_AGREEMENT = 0.02
_AGREEMENT_IN_4_BITS = 0.05


def _load(setup: Setup, device: torch.device, seed: int, implementation: str | None) -> Model:
    gc.collect()  # The model of the run before.
    torch.manual_seed(seed)
    return setup.load(dtype=models.dtype_on(device), experts_implementation=implementation).to(device)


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
    place, setup, corpus = prepare(text, checkpoint, device, steps, seed)

    model = _load(setup, place, seed, "turnout")
    models.experts_modules(model)  # Refuses a model that turnout would take no part in.
    print("\nWith turnout:", flush=True)
    runs = {"turnout": train(model, setup, corpus, seed)}
    load, continuation = expert_load(model, setup, corpus), sample(model, setup, corpus)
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
    print_sample(continuation)
    save_plot(runs, load, plot)
    return runs
