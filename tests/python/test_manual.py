"""The man page, shell completion and the pages of the manual agree with the product."""

import re

import pytest
from installed import Installation, output_of
from support import ROOT

COMMANDS = ["inspect", "convert", "diff", "verify", "layout"]
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("install")).prefix


def options_in_source():
    return set(re.findall(r'\{"(--[a-z-]+)"', (ROOT / "cli" / "options.c").read_text()))


def test_the_man_page_has_every_command_and_option(prefix):
    page = prefix / "share" / "man" / "man1" / "retensor.1"
    warnings = output_of("sh", "-c", 'groff -man -ww -z "$0" 2>&1', page)
    text = output_of("groff", "-man", "-Tascii", "-P-cbou", page)
    assert not warnings
    assert re.findall(r"^   retensor (\w+)", text, re.MULTILINE) == COMMANDS
    assert set(re.findall(r"^ {7}(--[a-z-]+)", text, re.MULTILINE)) == options_in_source()
    assert r"--rename '^module\.=>'" in text


def test_the_command_page_has_every_option():
    page = (ROOT / "docs" / "command.md").read_text()
    assert options_in_source() - set(re.findall(r"--[a-z-]+", page)) <= {"--help"}


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ([""], ["--help", "--version", *sorted(COMMANDS)]),
        (["con"], ["convert"]),
        (["convert", "a", "--d"], ["--dtype", "--dry-run"]),
        (["diff", "--d"], []),
        (["convert", "--dtype", "f"], ["f16", "f32", "f64"]),
        (["convert", "--replicas", "="], ["compare", "first"]),
        (["convert", "--to", "=", "m"], ["mindspore"]),
        (["convert", "--rules", "fuse-q"], ["fuse-qkv"]),
        (["convert", "mod"], []),
    ],
)
def test_completion(prefix, words, offered):
    script = (
        'source "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); _retensor; echo ${COMPREPLY[@]}'
    )
    completion = prefix / "share" / "bash-completion" / "completions" / "retensor"
    shown = output_of("bash", "-c", script, completion, prefix / "bin" / "retensor", *words)
    assert shown.split() == offered


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
