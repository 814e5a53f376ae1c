"""The manual lists every public name and option as the code has it, and none of its links is dead."""

import importlib
import inspect
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from ruamel.yaml import YAML

from docs import options
from megatron_rl import WorkerConfig
from megatron_rl.config import Section
from megatron_rl.losses import PolicyGradientLoss
from megatron_rl.trainer.config import RunConfig
from megatron_rl.trainer.plugins import build_loss

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
load_yaml = YAML(typ="safe", pure=True).load
EVERY_SECTION = """
{model: {path: model}, data: {path: train.jsonl}, steps: 1, output_dir: out, rollout: {sglang: {}}, sft: {steps: 1},
 teacher: {sglang: {urls: ["http://127.0.0.1:1"]}}, critic: {}, advantage: {name: gae}, eval: {data: {split: test}},
 checkpoint: {}}
"""


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def rows(page):
    """Yield the heading over each row of a table, the code in the row's first cell, and its second cell."""
    found, heading = tokens(page), None
    for at, token in enumerate(found):
        if token.type == "heading_open":
            heading = found[at + 1].content.strip("`")
        elif token.type == "tr_open" and found[at + 1].type == "td_open":
            code = [part.content for part in found[at + 2].children if part.type == "code_inline"]
            yield heading, code, found[at + 5].content.strip("`")


def anchors(page):
    found = tokens(page)
    titles = [found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_relative_link_and_anchor_leads_somewhere():
    known, dead = {page: anchors(page) for page in PAGES}, []
    for page in PAGES:
        links = [part.attrs["href"] for one in tokens(page) for part in one.children or () if part.type == "link_open"]
        for link in (link for link in links if "://" not in link):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in known.get(target, ())):
                dead.append(f"{page.name}: {link}")
    assert not dead


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_make_target_that_is_named_exists():
    targets = set(re.findall(r"^([\w.-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert set(re.findall(r"(?:`|\$ |^)make ([\w.-]+)", text, re.MULTILINE)) <= targets


def test_the_options_page_is_what_the_fields_say():
    assert options.PAGE.read_text(encoding="utf-8") == options.page(), "Run `make docs`."


def test_an_option_with_no_description_is_refused():
    class Mine(Section):
        silent: int = 1

    [option] = options.options(Mine, "mine.")
    with pytest.raises(ValueError, match=r"mine\.silent has no description"):
        options.row(option)


def test_every_option_is_listed_once_with_the_default_that_a_run_gets():
    listed = [(key, load_yaml(default)) for _, [key], default in rows(options.PAGE)]
    defaults = dict(listed)
    assert len(listed) == len(defaults)

    def check(section, prefix):
        for name, field in type(section).model_fields.items():
            key, value = prefix + name, getattr(section, name)
            if isinstance(value, Section) and not (prefix and name in WorkerConfig.model_fields):
                assert (key in defaults and defaults.pop(key) is None) == (field.default is None), key
                check(value, f"{key}.")
            elif name in section.model_fields_set:
                assert defaults.pop(key) == ("required" if field.is_required() else field.default), key
            elif isinstance(value, Section):
                assert type(value)(**defaults.pop(key)) == value, key
            else:
                assert defaults.pop(key) == (list(value) if isinstance(value, tuple) else value), key

    check(RunConfig.model_validate(load_yaml(EVERY_SECTION)), "")
    assert defaults == {"eval.sets.NAME.data": "required"}


def test_the_yaml_snippets_are_valid_in_a_run():
    demo = load_yaml(ROOT / "examples/demo.yaml")
    snippets = [token.content for page in PAGES for token in tokens(page) if token.info == "yaml"]
    assert snippets
    for snippet in snippets:
        build_loss(RunConfig.model_validate(demo | load_yaml(snippet)).loss)


@pytest.fixture(scope="module")
def api():
    """For each module or class with a heading in the API page, its listed names, each with how it is spelled."""
    listed, module = {}, None
    for heading, code, _ in rows(ROOT / "docs/api.md"):
        module = importlib.import_module(heading) if heading.startswith("megatron_rl") else module
        owner = module if heading == module.__name__ else getattr(module, heading)
        listed.setdefault(owner, {}).update({spelled.partition("(")[0]: spelled for spelled in code})
    return listed


def test_every_exported_name_is_listed(api):
    files = [file for folder in ("megatron_rl", "losses", "bridges") for file in (ROOT / folder).rglob("*.py")]
    exporting = [file.relative_to(ROOT) for file in files if "\n__all__ = " in file.read_text(encoding="utf-8")]
    assert exporting
    for file in exporting:
        parts = [part for part in file.with_suffix("").parts if part not in ("megatron_rl", "__init__")]
        module = importlib.import_module(".".join(["megatron_rl", *parts]))
        assert set(api.get(module, ())) == set(module.__all__), module.__name__


def test_every_public_member_of_a_class_with_a_heading_is_listed(api):
    for cls in filter(inspect.isclass, api):
        members = {name for name in (*vars(cls), *inspect.get_annotations(cls)) if not name.startswith("_")}
        assert members <= {name for base in cls.__mro__ for name in api.get(base, ())}, cls.__name__


def parameters(function):
    """By name, each parameter's kind and default. A default that code makes counts as `...`."""
    found = {}
    for name, one in inspect.signature(function).parameters.items():
        made = inspect.isfunction(one.default) or repr(one.default) == "<factory>"
        found[name] = one.kind, ... if made else one.default
    return {name: value for name, value in found.items() if name != "self"}


def test_the_signatures_are_the_codes(api):
    spellings = [(owner, *item) for owner, names in api.items() for item in names.items() if "(" in item[1]]
    assert spellings
    for owner, name, spelled in spellings:
        inherits, scope = spelled.endswith(", ...)"), dict(inspect.getmembers(importlib.import_module("megatron_rl")))
        exec(f"def {spelled.replace(', ...)', ')')}: pass", scope)
        listed = (parameters(PolicyGradientLoss) if inherits else {}) | parameters(scope[name])
        actual = parameters(getattr(owner, name))
        assert listed == actual, spelled
        assert inherits or list(listed) == list(actual), spelled
