"""The demo's picture: loss curves beside the load on each expert."""

import itertools
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from turnout.demo.text import Tokens
from turnout.demo.training import Run


def save_plot(runs: dict[str, Run], load: Tokens, path: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    curves, heat_map = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    for (name, run), style in zip(runs.items(), itertools.cycle(("o-", "x--", "s:")), strict=False):
        (line,) = curves.plot(list(run.held_out_loss), list(run.held_out_loss.values()), style, label=name)
        curves.plot(run.training_loss, color=line.get_color(), alpha=0.25, linewidth=0.7)
    curves.set(title="Held-out loss (training loss is faint)", xlabel="step", ylabel="nats per token")
    curves.legend(frameon=False)

    image = heat_map.imshow(load / load.mean(axis=1, keepdims=True), aspect="auto", vmin=0)
    heat_map.set(title="Expert load after training with turnout", xlabel="expert", ylabel="MoE layer")
    for axis in (heat_map.xaxis, heat_map.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(image, label="tokens / the layer's mean")
    figure.savefig(path, dpi=110)
    print(f"\nThe plot of loss and expert load is {path.resolve()}")
