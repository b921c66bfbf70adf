import json
import re
import runpy

import pytest

from tests.processes import ROOT
from tools import publish_benchmarks

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    (page.name, code) for page in PAGES for code in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)
]


@pytest.mark.parametrize(("page", "code"), EXAMPLES, ids=[page for page, _ in EXAMPLES])
def test_examples_run(page, code, request):
    if "jit." in code:
        request.getfixturevalue("needs_nvrtc")
    names = {}
    exec(code, names)
    assert "out" not in names or names["out"].isfinite().all()


def test_links_lead_somewhere():
    prose = {page: re.sub(r"```.*?```|`.*?`", "", page.read_text("utf-8"), flags=re.S) for page in PAGES}
    links = [(page, link) for page, text in prose.items() for link in re.findall(r"\]\((?!http)([^)#]+)", text)]
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_picture_is_the_geometrys():
    drawing = runpy.run_path(str(ROOT / "tools" / "draw_windows.py"))["drawing"]()
    assert (ROOT / "docs" / "windows.svg").read_text() == drawing


def test_the_benchmarks_page_and_chart_are_those_of_the_figures():
    published = publish_benchmarks.published()
    assert {name: (ROOT / "docs" / name).read_text("utf-8") for name in published} == published
    cases = [case["case"] for case in json.loads((ROOT / "docs" / "benchmarks.json").read_text("utf-8"))["cases"]]
    tables = "".join(re.findall(r"table: .*?<!-- end -->", published["benchmarks.md"], re.S))
    assert sorted(re.findall(r"^\| `(.*?)`", tables, re.M)) == sorted(cases)
