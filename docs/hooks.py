"""MkDocs hooks that bring the README, linked source files and the generated reference into the site."""

import argparse
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import datamodules
import pipeline
from launch.arguments import build_parser

ROOT = Path(__file__).parents[1]
_TOP_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}
_RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+(?=[)#])")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the top-level pages, and a listing of each file outside docs/ that a page links to."""
    for source, page in _TOP_PAGES.items():
        files.append(File.generated(config, page, abs_src_path=str(ROOT / source)))
    linked = {
        _in_repository(link, file)
        for file in files.documentation_pages()
        for link in _RELATIVE_LINK.findall(file.content_string)
    }
    for path in sorted(linked):
        if _in_site(path).startswith("source/") and (ROOT / path).is_file():
            listing = f"# {path}\n\n````{Path(path).suffix[1:]}\n{(ROOT / path).read_text()}````\n"
            files.append(File.generated(config, _in_site(path), content=listing))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Pages link to each other as they lie in the repository, so that they also read well there."""
    here = page.file.src_uri
    if here.startswith("source/"):
        return markdown

    def moved(link: re.Match[str]) -> str:
        return posixpath.relpath(_in_site(_in_repository(link[0], page.file)), posixpath.dirname(here) or ".")

    generated = {"reference/commands.md": command_reference, "reference/python.md": python_reference}.get(here, tuple)
    return "\n\n".join([_RELATIVE_LINK.sub(moved, markdown), *generated()])


def python_reference() -> Iterator[str]:
    for package in (datamodules, pipeline):
        top = package.__name__
        yield f"## {top}\n\n{package.__doc__}"
        homes = {name: _defined_at(top, module, name) for module, names in package._PUBLIC.items() for name in names}
        for name in sorted(homes, key=lambda name: (name[0].isupper(), name)):
            yield f"::: {homes[name]}"
        for former, name in getattr(package, "FORMER_NAMES", {}).items():
            yield f"`{top}.{former}` is the former name of [`{top}.{name}`][{homes[name]}]."


def _defined_at(package: str, module: str, name: str) -> str:
    """A subpackage may export a name lazily too, which hides it from a reader of the source."""
    folder = ROOT / package / module.replace(".", "/")
    defining = [
        file for file in sorted(folder.rglob("*.py")) if re.search(rf"^(def|class) {name}\b", file.read_text(), re.M)
    ]
    if not defining:
        return f"{package}.{module}.{name}"
    return ".".join([*defining[0].relative_to(ROOT).with_suffix("").parts, name]).replace(".__init__", "")


def command_reference() -> Iterator[str]:
    [subcommands] = [action for action in build_parser()._actions if action.dest == "command"]
    for name, parser in subcommands.choices.items():
        shown = [action for action in parser._actions if action.dest != "help" and action.help != argparse.SUPPRESS]
        positionals = [action.dest.upper() for action in shown if not action.option_strings]
        yield f"## vidlang {name}\n\n{parser.description}."
        yield f"```text\n{' '.join(['vidlang', name, *positionals])} [FLAGS]\n```"
        yield "\n".join(["| Argument | Meaning | Default |", "|---|---|---|", *map(_row, shown)])
        yield parser.epilog or ""


def _row(action: argparse.Action) -> str:
    name = ", ".join(action.option_strings) or action.dest.upper()
    choices = "one of " + ", ".join(f"`{choice}`" for choice in action.choices) if action.choices else ""
    meaning = ": ".join(filter(None, [action.help, choices])).replace("|", r"\|").replace("*", r"\*")
    default = "" if action.default is None or action.default is False else f"`{action.default}`"
    return f"| `{name}` | {meaning} | {'required' if action.required else default} |"


def _in_repository(link: str, file: File) -> str:
    folder = "" if file.src_uri in _TOP_PAGES.values() else posixpath.dirname(f"docs/{file.src_uri}")
    return posixpath.normpath(posixpath.join(folder, link))


def _in_site(path: str) -> str:
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return _TOP_PAGES.get(path, f"source/{path}.md")
