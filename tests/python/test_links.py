"""The manual's links, and the paths and commands that it names, lead to things that exist."""

import re

import pytest
from daemons import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A path that starts with one of these is taken to be in the repository.
FOLDERS = "base|bazel|client|deploy|docs|examples|kernels|proto|server|storage|tests"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links_lead_to_files_and_headings(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


@each_page
def test_source_paths_exist(page):
    paths = re.findall(rf"(?<![\w/.-])(?:{FOLDERS})/[\w/.*-]*", page.read_text())
    assert [path for path in paths if not any(ROOT.glob(path.rstrip("./")))] == []


@each_page
def test_commands_of_run_exist(page):
    known = re.findall(r"^  ([a-z][\w-]*) ", (ROOT / "run").read_text(), re.M)
    named = re.findall(r"\./run ([a-z][\w-]*)", page.read_text())
    assert set(named) - {*known, "help"} == set()


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert {f"docs/{page.name}" for page in others} - set(links(readme)) == set()
