"""The documentation's code blocks run, its transcripts match the actual output, and its links resolve."""

import re

import pytest
from docs.pages import CODE_BLOCK_PATTERN, PAGES, ROOT, replay_page

from bayesspec.cli.commands import bayesspec as commands
from bayesspec.model.expression_compiler import ELEMENTWISE_FUNCTIONS
from bayesspec.registry import load_registry

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def read_page(page):
    return (ROOT / page).read_text("utf-8")


def normalize_rounding(text):
    """Remove the machine-dependent parts of `text`: error estimates, the horizontal rules beside them, last digits."""
    text = re.sub(r"─+ (.*error( up to)?) [\d.e-]+", r"\1", text)
    return re.sub(r"\d\.\d{12,}", lambda number: f"{float(number[0]):.9g}", text)


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK_PATTERN.sub("", read_page(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def iterate_links(page):
    prose = re.sub(r"`[^`\n]*`", "", CODE_BLOCK_PATTERN.sub("", read_page(page)))
    for target in re.findall(r"\]\(([^)\s]+)\)", prose):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@parametrize_pages
def test_page_blocks_run_and_transcripts_match(page, tmp_path):
    assert normalize_rounding(replay_page(page, tmp_path)) == normalize_rounding(read_page(page)), (
        "refresh with: python tests/docs/pages.py"
    )


@parametrize_pages
def test_page_links_resolve(page):
    broken_links = [
        (path, anchor)
        for path, anchor in iterate_links(page)
        if not path.exists() or (anchor and anchor not in find_anchors(path))
    ]
    assert not broken_links


@parametrize_pages
def test_page_has_no_install_by_package_name(page):
    assert not re.search(r"install ['\"]?bayesspec", read_page(page))


def test_readme_links_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in iterate_links(ROOT / "README.md")}


def test_readme_first_block_equals_coin_spec():
    assert CODE_BLOCK_PATTERN.search(read_page("README.md"))[2] == read_page("specs/coin.yaml")


def test_specs_readme_links_every_example():
    specs = {path for path in (ROOT / "specs").rglob("*") if path.suffix in (".yaml", ".bayes")}
    assert specs <= {path for path, _ in iterate_links(ROOT / "specs" / "README.md")}


def test_reference_lists_every_query_function_and_option():
    options = [option.opts for option in commands.commands["run"].params if option.param_type_name == "option"]
    required_terms = {
        "docs/queries.md": [[f"`{name}("] for name in load_registry(()).queries],
        "docs/language.md": [[f"`{name}`"] for name in ELEMENTWISE_FUNCTIONS],
        "docs/command-line.md": [*([f"`{name}"] for name in commands.commands), *options],
    }
    for page, entries in required_terms.items():
        assert not [entry for entry in entries if not any(word in read_page(page) for word in entry)]
