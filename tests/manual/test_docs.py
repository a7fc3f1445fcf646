"""The manual's ```bash blocks run as they stand, its ```yaml blocks load, and its links lead somewhere."""

import re
import shutil
import sysconfig
from pathlib import Path

import pytest
from launching import ROOT, farspan, run

from farspan.config.load import load_stages

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    found = ((page, re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)) for page in PAGES)
    return [pytest.param(text, id=f"{page.stem}-{n}") for page, texts in found for n, text in enumerate(texts)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """What the manual assumes: a trained `runs/tiny`, and text in `my-text/`."""
    folder = tmp_path_factory.mktemp("manual")
    (folder / "my-text").mkdir()
    for name in ("argparse", "calendar", "difflib", "textwrap"):
        shutil.copy(Path(sysconfig.get_path("stdlib"), f"{name}.py"), folder / "my-text" / f"{name}.txt")
    run(farspan("train", "tiny", "data.length=256", "train.steps=3", "eval.every=0"), cwd=folder)
    return folder


@pytest.mark.parametrize("script", blocks("bash"))
def test_the_commands_run(folder, script):
    assert "Traceback" not in run(["bash", "-euc", script], cwd=folder).stderr


@pytest.mark.parametrize("text", blocks("yaml"))
def test_the_configs_load(tmp_path, text):
    (tmp_path / "shown.yaml").write_text(text)
    assert load_stages(tmp_path / "shown.yaml") != load_stages(None)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
