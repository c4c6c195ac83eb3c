"""Reads the manual's pages, and the code in them."""

import re

from daemons import ROOT


def page(name):
    return (ROOT / ("" if name == "README" else "docs") / f"{name}.md").read_text()


def blocks(name, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.S)
