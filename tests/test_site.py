"""Every page of the site has a title and an example, and every public name is listed."""

import ast
import json
import re
import runpy
from pathlib import Path

import doctorai

NBS = Path(__file__).parents[1] / "nbs"
PAGES = {
    path.relative_to(NBS).as_posix(): json.loads(path.read_text("utf-8"))["cells"]
    for path in sorted(NBS.rglob("*.ipynb"))
    if ".ipynb_checkpoints" not in path.parts
}


def source(cell):
    return "".join(cell["source"])


def code_of(page):
    return [cell for cell in PAGES[page] if cell["cell_type"] == "code"]


MODULES = [page for page in PAGES if any(source(cell).startswith("#| default_exp") for cell in code_of(page))]


def test_every_page_opens_with_a_title_and_a_description():
    assert [page for page, cells in PAGES.items() if not re.match(r"# \S.*\n\n> \S", source(cells[0]))] == []


def test_no_two_modules_share_a_title():
    titles = [source(PAGES[page][0]).splitlines()[0] for page in MODULES]
    assert [title for title in titles if titles.count(title) > 1] == []


def is_example_with_output(cell):
    return cell["outputs"] and not re.search(r"^#\| (export|hide)|^show_doc\(", source(cell), re.M)


def test_every_module_shows_an_example_with_its_output():
    assert len(MODULES) > 100
    assert [page for page in MODULES if not any(map(is_example_with_output, code_of(page)))] == []


def is_crowded(cell):
    lines, nodes = source(cell).splitlines(), ast.parse(source(cell)).body
    return len(lines) > 50 and sum(isinstance(node, ast.FunctionDef | ast.ClassDef) for node in nodes) > 1


def test_no_long_cell_holds_several_definitions():
    assert [page for page in MODULES if any(map(is_crowded, code_of(page)))] == []


def test_links_between_pages_lead_somewhere():
    links = [
        (page, link)
        for page, cells in PAGES.items()
        for cell in cells
        if cell["cell_type"] == "markdown"
        for link in re.findall(r"\]\(([^():#]+\.ipynb)", source(cell))
    ]
    assert links and [(page, link) for page, link in links if not ((NBS / page).parent / link).exists()] == []


def test_the_sidebar_has_every_page():
    sidebar = re.findall(r"[\w/*]+(?:\.ipynb|\*)", (NBS / "_quarto.yml").read_text("utf-8"))
    listed = {path.relative_to(NBS).as_posix() for pattern in sidebar for path in NBS.glob(pattern)}
    assert set(PAGES) - listed == set()


def test_signatures_are_shown_as_written():
    as_written = runpy.run_path(str(NBS / "signatures.py"))["as_written"]
    subset = as_written("doctorai/evaluation/predictions.py", "Predictions.subset")
    assert subset.startswith("def subset(") and "keep: ArrayLike,  # True or false" in subset and subset.endswith(":")
    assert "mask: Tensor  # steps × patients" in as_written("doctorai/data/batches/padding.py", "Padded")
    assert as_written("doctorai/training/neural/learner.py", "gru_learner") is None  # nbdev lists its `**options`


def test_every_public_name_is_listed_once_with_its_page():
    "The site runs these cells as it is built, so it is they that are checked, and not their stored output."
    *setup, last = "\n".join(map(source, code_of("api.ipynb"))).splitlines()
    names = {}
    exec("\n".join(setup), names)
    listed = re.findall(r"^\| \[<code>(\w+)</code>\]\((\S+)#\w+\) \| \S", eval(last, names).data, re.M)
    assert sorted(name for name, _ in listed) == doctorai.__all__
    for name, page in listed:
        assert any(re.search(rf"^(def|class) {name}\b", source(cell), re.M) for cell in code_of(page)), name
