"""The README and the pages under docs/, against the program that they describe."""

import ast
import re
import shlex
import textwrap
from pathlib import Path

import pytest
import typer

from layerswarm.cli.app import app

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = {page: page.read_text(encoding="utf-8") for page in (README, *sorted((ROOT / "docs").glob("*.md")))}
PROGRAM = typer.main.get_command(app)
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"]\((?!http)([^)#]*)#?([^)]*)\)")
NOT_COMMANDS = {
    "invite INVITE",
    "proof 1",
    r"record 1\0",
    r"seal 1\0",
}  # a printed line, and what signatures begin with
UsageError = typer.BadParameter.__base__


def commands_in(text):
    """Yield each command that a page gives, and whether it must be whole. In a sentence it may be only named."""
    for language, block in FENCE.findall(text):
        if language in ("sh", "ini"):
            for line in re.findall(r"(?:^|&& |/bin/)layerswarm (.*)", block.replace("\\\n", ""), re.MULTILINE):
                yield line.partition(" && ")[0], True
    for span in re.findall(r"`([^`]+)`", FENCE.sub("", text)):
        first, _, rest = " ".join(span.split()).partition(" ")
        if first == "layerswarm" and rest:
            yield rest, False
        elif first in PROGRAM.commands and rest:
            yield f"{first} {rest}", False


def mistake_in(line, is_whole):
    """Parse a line without running it. `[…]` marks what is optional, and `N` a number."""
    words = ["2" if word == "N" else word for word in shlex.split(re.sub(r"[\[\]]|\.\.\.", "", line), comments=True)]
    command = PROGRAM
    while words and words[0] in getattr(command, "commands", ()):
        command = command.commands[words.pop(0)]
    if hasattr(command, "commands"):
        return None if set(words) <= {"--help", *flags_of(command)} else f"No such command: {words}"
    if not is_whole and words and words[-1] in flags_of(command):
        words.pop()
    try:
        command.make_context("layerswarm", [word for word in words if word != "--verbose"])
    except UsageError as error:
        if is_whole or type(error).__name__ != "MissingParameter":
            return error.format_message()
    return None


def flags_of(command):
    return {name for parameter in command.params for name in parameter.opts if name.startswith("--")}


def all_commands(name="layerswarm", command=PROGRAM):
    yield name, command
    for child_name, child in getattr(command, "commands", {}).items():
        yield from all_commands(child_name, child)


def test_every_command_in_the_manual_parses():
    found = [(page.name, *each) for page, text in PAGES.items() for each in commands_in(text)]
    assert len(found) > 100
    mistakes = {(name, line): mistake_in(line, is_whole) for name, line, is_whole in found if line not in NOT_COMMANDS}
    assert {where: mistake for where, mistake in mistakes.items() if mistake} == {}


@pytest.mark.parametrize(
    "line", ["chta", "cache delete", "chat --max-token 5", "node MODEL --precision int3", "status now", "finetune DATA"]
)
def test_a_wrong_command_would_be_noticed(line):
    (found,) = commands_in(f"```sh\npip install . && layerswarm {line}   # a remark\n```")
    assert mistake_in(*found)


def test_the_manual_names_every_command_and_flag():
    manual = "".join(PAGES.values())
    flags = set(re.findall(r"--[a-z][a-z-]*", manual))
    assert not {f"{name} {flag}" for name, command in all_commands() for flag in flags_of(command) - flags}
    assert not [name for name in PROGRAM.commands if f"`{name}`" not in PAGES[ROOT / "docs" / "commands.md"]]


def test_every_python_sample_is_python():
    for page, text in PAGES.items():
        for language, block in FENCE.findall(text):
            if language == "python":
                ast.parse(textwrap.dedent(block), page.name)


def test_every_link_in_the_manual_leads_somewhere():
    for page, text in PAGES.items():
        for file, anchor in LINK.findall(text):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, file, anchor)


def test_the_readme_links_every_page():
    linked = {ROOT / file for file, _ in LINK.findall(PAGES[README])}
    assert not PAGES.keys() - linked - {README}
