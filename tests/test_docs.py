"""The manual's examples run, and its links and paths lead somewhere."""

import re
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pytest
import tables

import raylance

ROOT = Path(__file__).parent.parent
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def example_table(path):
    data = tables.rows().rename_columns({"v": "embedding", "label": "tenant"})
    times = np.datetime64("2026-01-01", "us") + np.arange(len(data)).astype("m8[h]")
    dataset = tables.write(path, data.append_column("created_at", pa.array(times)))
    return tables.index_vectors(dataset, "embedding").uri


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.name
)
def test_examples_run_and_keep_the_rows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uri = example_table(tmp_path / "docs.lance")
    before, names = lance.dataset(uri).to_table(), {"raylance": raylance, "lance": lance}
    names |= {"uri": uri, "uris": [uri]}
    for example in EXAMPLE.findall(page.read_text()):
        exec(example.replace("s3://bucket/docs.lance", uri), names)
    assert lance.dataset(uri).to_table().sort_by("id") == before


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in anchors, f"{target}#{anchor}"


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_named_source_paths_exist(page):
    paths = re.findall(r"[` ]((?:raylance|actors|scripts|tests)/[\w./]*\w)", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_api_page_has_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    assert set(raylance.__all__) - words == set()
