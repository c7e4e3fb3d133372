"""The pictures of a dump, and the viewer in a real browser."""

import itertools
import random
import runpy
from xml.etree import ElementTree

import pytest
import torch

import ruda_fusion as rf
from benchmarks import browser as chromium
from ruda_fusion.report.viewer import folding, layout

pytest.importorskip("fast_sugiyama")

MARKUP = "<img src=x>&amp;'\"${digest}"
PROGRAM = f"""
def model(x, w):
    for _ in range(32):
        x = (x @ w).tanh() * 2  # </script><!-- {MARKUP}
    if x.sum() > 0:
        x = x + 1
    return x.lgamma().neg()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("viewer")


@pytest.fixture(scope="module")
def context(folder):
    path = folder / f"{MARKUP}\x01.py"
    path.write_text(PROGRAM)
    context = rf.fuse(backend="numpy", lines=True)
    context(runpy.run_path(str(path))["model"])(torch.ones(8, 8), torch.eye(8))
    return context


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("selenium")
    if (driver := chromium.start()) is None:
        pytest.skip("needs chromium and chromedriver")
    yield driver
    driver.quit()


@pytest.fixture
def page(browser, context, folder):
    """A function from a selector to the elements of the open viewer."""
    context.dump(folder / "graph.html")
    browser.get((folder / "graph.html").as_uri())
    browser.implicitly_wait(5)
    yield lambda selector: browser.find_elements("css selector", selector)
    assert browser.get_log("browser") == []


def outline(names):
    def show(items):
        return "".join(
            f"({show(item.copies[0])}){len(item.copies)}"
            if isinstance(item, tuple)
            else names[item]
            for item in items
        )

    items = folding.fold([{"name": name, "reason": "", "calls": [0]} for name in names])
    assert list(folding.flatten(items)) == list(range(len(names)))
    assert all(names[step] == names[drawn] for step, drawn in folding.stand_ins(items).items())
    return show(items)


def test_layers_fold_inside_the_turns_of_a_loop():
    assert outline("e" + "nmmmam" * 32 + "h") == "e(nmmmam)32h"
    assert outline(("e" + "abc" * 12 + "h") * 5) == "(e(abc)12h)5"
    assert outline("abab") == "abab"
    rng = random.Random(0)
    for _ in range(50):
        outline("".join(rng.choice(["a", "ab", "ba"]) * rng.randint(1, 9) for _ in range(30)))


def test_edges_lead_down_and_no_nodes_overlap():
    rng = random.Random(0)
    edges = sorted(
        {(rng.randrange(max(0, at - 9), at), at) for at in rng.choices(range(1, 60), k=70)}
    )
    found = layout.lay_out(range(64), edges)
    assert [found.nodes[source][1] < found.nodes[target][1] for source, target in edges] == [
        True
    ] * len(edges)
    ends = [(found.nodes[source], found.nodes[target]) for source, target in edges]
    assert sorted((way[0], way[-1]) for way in found.edges) == sorted(ends)
    for (x, y), (across, down) in itertools.combinations(found.nodes.values(), 2):
        assert max(abs(x - across), abs(y - down)) > 0.99


def test_the_picture_is_well_formed_and_folded(context, folder):
    context.dump(folder / "graph.svg")
    root = ElementTree.parse(folder / "graph.svg").getroot()
    texts = [element.text for element in root.findall(".//{*}text")]
    assert "31 times" in texts and texts.count("tanh_mul") == 1
    assert any(MARKUP in element.text for element in root.findall(".//{*}title"))


def test_a_click_shows_a_kernel_and_the_programs_text_stays_text(browser, page):
    assert [frame.text for frame in page("summary")] == ["31 times"]
    page(".repeat .pair > :last-child .kernel")[0].click()
    details = page("#details")[0].text
    for words in ("ends at: mm", "512 B", "= tanh(", "def fused_tanh_mul", f"<!-- {MARKUP}"):
        assert words in details
    assert [node.text for node in page(".pair > :first-child .chosen text")] == ["tanh", "mul"]
    assert len(page("#details option")) == 31
    assert browser.execute_script("return document.images.length") == 0


def test_the_ranked_lines_lead_to_their_steps(page):
    first, second = (item.text for item in page("#costs li"))
    assert "return x.lgamma().neg()" in first and "Write it with ops that fuse" in first
    assert "if x.sum() > 0:" in second
    page("#costs button")[0].click()
    assert page("#details h2")[0].text == "lgamma"


def test_search_finds_source_lines_and_goes_round(page):
    page("#search")[0].send_keys("lgamma().NEG")
    assert page("#found")[0].text == "3 found"
    names = []
    for _ in range(4):
        names.append(page("#details h2")[0].text)
        page("#search")[0].send_keys("\n")
    assert names == ["fused_add", "lgamma", "fused_neg", "fused_add"]


def test_a_notebook_shows_a_context(browser, context, folder, page):
    assert rf.fuse()._repr_html_() is None
    (folder / "notebook.html").write_text(context._repr_html_(), encoding="utf-8")
    browser.get((folder / "notebook.html").as_uri())
    browser.switch_to.frame(0)
    assert [frame.text for frame in page("summary")] == ["31 times"]
