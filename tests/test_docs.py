import gzip
import re
import shlex
import subprocess
import sys

import pytest
from reference import ROOT

import kallen
from kallen.generation.card import CARD_KEYS, read_card


def read_code_blocks(page, language):
    """Return the fenced code blocks of `language` in the Markdown file `page`."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/generate.md"])
def test_python_examples_run(page):
    namespace = {}
    exec("\n".join(read_code_blocks(page, "python")), namespace)
    assert namespace["run"].cross_section > 0


@pytest.mark.parametrize("page", ["docs/integrate.md", "docs/fit.md", "docs/production.md"])
def test_tutorial_assertions_hold(page, tmp_path, monkeypatch):
    code = "\n".join(read_code_blocks(page, "python"))
    monkeypatch.chdir(tmp_path)
    assert code.count("\nassert ") >= 3
    exec(code, {})


def test_readme_example_writes_requested_events(tmp_path):
    line = next(
        line for line in "".join(read_code_blocks("README.md", "sh")).splitlines() if line.startswith("kallen generate")
    )
    subprocess.run([sys.executable, "-m", *shlex.split(line)], cwd=tmp_path, check=True, capture_output=True)
    assert gzip.decompress((tmp_path / "w.lhe.gz").read_bytes()).count(b"<event>") == 100_000


def test_card_page_has_valid_example_and_lists_every_key(tmp_path):
    (tmp_path / "card.toml").write_text(read_code_blocks("docs/card.md", "toml")[0])
    assert read_card(tmp_path / "card.toml", {}).process.parameters["MT"] == 172.5
    assert all(f"`{key}`" in (ROOT / "docs" / "card.md").read_text() for key in CARD_KEYS)


def test_docs_list_public_names_and_have_valid_links():
    assert all(f"`{name}`" in (ROOT / "docs" / "api.md").read_text() for name in kallen.__all__)
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for name, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert target.exists(), (page, name)
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
