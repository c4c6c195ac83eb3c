"""The manual's charts."""

import numpy
from matplotlib.figure import Figure

SERIES = {
    "limit": ("Memory limit", "#b0b0b0"),
    "update": ("offloadd", "#0072b2"),
    "torch": ("PyTorch's fused AdamW", "#e69f00"),
    "deepspeed": ("DeepSpeed", "#cc79a7"),
}


def draw(cases, path):
    """`cases` has, for each label, each series' nanoseconds a parameter in every round."""
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    axes, places = figure.subplots(), numpy.arange(len(cases))
    for number, (key, (label, color)) in enumerate(SERIES.items()):
        low, median, high = numpy.percentile([c[key] for c in cases.values()], (25, 50, 75), axis=1)
        spread = (median - low, high - median)
        axes.bar(places + 0.2 * number - 0.3, median, 0.2, yerr=spread, label=label, color=color)
    axes.set_xticks(places, [name.replace(", ", "\n").replace(": ", "\n") for name in cases])
    axes.set_ylabel("Nanoseconds a parameter (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(SERIES), frameon=False)
    figure.savefig(path, dpi=90)


def draw_busy(curves, path):
    """`curves` has, for each f, each side's busy."""
    series = {
        "offloadd": ("offloadd", "#0072b2"),
        "not early": ("offloadd without the early update", "#56b4e9"),
        "Reflow": ("DeepSpeed's Reflow", "#e69f00"),
        "DeepSpeed": ("DeepSpeed", "#cc79a7"),
    }
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, fine = figure.subplots(), numpy.linspace(min(curves), max(curves))
    axes.plot(
        fine, numpy.minimum(3 * fine, 1), ":", color="#808080", label="No schedule can do better"
    )
    for key, (label, color) in series.items():
        axes.plot(
            list(curves), [each[key] for each in curves.values()], "o-", label=label, color=color
        )
    axes.set(xlabel="f, a forward pass over an ordinary update", ylabel="Busy", ylim=(0, 1.02))
    axes.set_title("Simulated, with clipping active and one pass a step")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", ncols=2, frameon=False)
    figure.savefig(path, dpi=90)


def draw_losses(runs, path):
    """`runs` has, for each title and each optimizer, the mean held-out loss by step."""
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, (title, curves) in zip(
        figure.subplots(1, len(runs), squeeze=False)[0], runs.items(), strict=True
    ):
        for (label, curve), style in zip(curves.items(), ("o-", "s--", "^-.", "x:"), strict=False):
            axes.plot(list(curve), list(curve.values()), style, label=label, markersize=4)
        axes.set(title=title, xlabel="Step", ylabel="Held-out loss")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=90)
