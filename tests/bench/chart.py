"""The chart of docs/performance.md."""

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
