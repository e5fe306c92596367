"""The manual agrees with the code, and with itself."""

import re
import shlex

import pytest
import typer.main

from gpusteward.cli import app
from gpusteward_lab.manual.__main__ import PAGES
from tests.support import CHECKOUT

DOCS = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")])
each_doc = pytest.mark.parametrize("doc", DOCS, ids=lambda path: str(path.relative_to(CHECKOUT)))
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def links(doc):
    targets = re.findall(r"\]\(([^)\s]+)\)", FENCED.sub("", doc.read_text()))
    return [target.partition("#")[::2] for target in targets if "://" not in target]


def anchors(doc):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", doc.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings}


@pytest.mark.parametrize("name", PAGES)
def test_the_references_are_not_stale(name):
    assert (CHECKOUT / "docs/reference" / name).read_text() == PAGES[name](), "run `make generate`"


@each_doc
def test_links_lead_somewhere(doc):
    for path, anchor in links(doc):
        target = doc.parent / path if path else doc
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    readme = CHECKOUT / "README.md"
    assert {CHECKOUT / path for path, _ in links(readme)} >= set(DOCS) - {readme}


@each_doc
def test_the_commands_and_flags_that_it_shows_exist(doc):
    root = typer.main.get_command(app.build())
    blocks = FENCED.findall(doc.read_text())
    shell = "".join(text for kind, text in blocks if kind in ("sh", "console")).replace("\\\n", "")
    calls = re.findall(r"^(?:\$ )?(?:gpusteward|kubectl gpu) ([^|>#\n]*)", shell, re.MULTILINE)
    for call in calls:
        command, words = root, shlex.split(call)
        while hasattr(command, "commands") and words and not words[0].startswith("-"):
            assert words[0] in command.commands, call
            command = command.commands[words.pop(0)]
        if not command.context_settings.get("ignore_unknown_options"):
            valid = {
                flag for param in command.params for flag in (*param.opts, *param.secondary_opts)
            }
            before_dashes = words[: words.index("--")] if "--" in words else words
            given = {word.partition("=")[0] for word in before_dashes if re.match("--?[a-z]", word)}
            assert given <= valid | {"--help"}, call
