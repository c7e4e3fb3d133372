"""The viewer, in a real browser."""

import itertools
import json
import re
from collections import Counter
from pathlib import Path

import pytest
import torch

import ruda_fusion
from benchmarks import browser as chromium
from ruda_fusion.report.dump import dump
from tests.report.conftest import MARKUP, dumped

pytest.importorskip("fast_sugiyama")
selenium = pytest.importorskip("selenium.webdriver")
Keys = selenium.Keys

DATA = Path(__file__).parent.parent / "data"
STEP_NODES = ".pair > :last-child .node"
UNITS = {"\u00b5s": 1e-6, "ms": 1e-3, "s": 1}


class Page:
    """An open viewer. What it reads, it reads in one request, since each takes a while."""

    _visits = itertools.count()

    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def open(self, path, fragment=""):
        """With a new query it is loaded anew, even if it is open already."""
        self.driver.get(f"{path.as_uri()}?{next(self._visits)}{fragment}")
        self.settle()

    def settle(self):
        """Waits until the page has drawn what it does for each frame."""
        self.driver.execute_async_script(
            "requestAnimationFrame(() => requestAnimationFrame(arguments[0]))"
        )

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def click(self, words):
        self.driver.find_element("partial link text", words).click()

    def press(self, keys):
        selenium.ActionChains(self.driver, duration=0).send_keys(keys).perform()

    def each(self, selector, expression):
        script = f"return [...document.querySelectorAll(arguments[0])].map((own) => {expression})"
        return self.run(script, selector)

    def texts(self, selector):
        return self.each(selector, "own.innerText ?? own.textContent")

    def text(self, selector):
        (text,) = self.texts(selector)
        return text

    def box(self, selector):
        return self.each(selector, "own.getBoundingClientRect().toJSON()")[0]

    def rows(self):
        titles, *rows = self.each("tr", "[...own.cells].map((cell) => cell.innerText.trim())")
        return [dict(zip(titles, row, strict=True)) for row in rows]

    def sort_by(self, title):
        self.driver.find_element("xpath", f"//th/button[.='{title}']").click()

    def chosen(self):
        """The step that the graph marks, if its node is wholly in view."""
        both = "[own.getBoundingClientRect().toJSON(), own.dataset.step]"
        (view, _), (node, step) = self.each(f"#viewport, {STEP_NODES}.chosen", both)
        assert view["top"] <= node["top"] < node["bottom"] <= view["bottom"]
        assert view["left"] <= node["left"] < node["right"] <= view["right"]
        return int(step)

    def scroll(self):
        return self.each("#viewport", "own.scrollTop / own.scrollHeight")[0]

    def focus(self):
        """The id or else the text of the element that has the focus, which must show that."""
        visible = "getComputedStyle(own).outlineStyle !== 'none'"
        ((name, is_visible),) = self.each(":focus", f"[own.id || own.textContent, {visible}]")
        assert is_visible
        return name


@pytest.fixture(scope="module")
def browser():
    if (driver := chromium.start()) is None:
        pytest.skip("needs chromium and chromedriver")
    driver.set_window_size(1100, 800)  # it draws without a GPU, so each pixel takes time
    yield driver
    driver.quit()


@pytest.fixture
def page(browser):
    yield Page(browser)
    assert browser.get_log("browser") == []


def seconds(text):
    number, unit = text.split()
    return float(number) * UNITS[unit]


def step_of(document, name, module):
    """The position of the first step of this name in this module."""
    paths = {at: own["path"] for at, own in enumerate(document["modules"])}
    found = [(step["name"], paths.get(step.get("module"))) for step in document["steps"]]
    return found.index((name, module))


def check_the_table_of_times(page, document):
    """Every step that ran is in it, its shares make up the whole, and the longest is first."""
    rows = page.rows()
    times = [seconds(row["time"]) for row in rows if row["time"]]
    assert times == sorted(times, reverse=True)
    assert sum(times) == pytest.approx(document["profile"]["seconds"], rel=0.02)
    shares = sum(float(row["share"][:-1]) for row in rows if row["share"])
    assert shares == pytest.approx(100, abs=2 + 0.05 * len(rows))
    return rows


def test_where_the_time_goes(page, training):
    page.open(training.path)
    rows = check_the_table_of_times(page, training.document)
    ran = [step for step in training.document["steps"] if step["calls"]]
    assert sum(int(row["count"] or 0) for row in rows) == len(ran)
    forward = [step for step in ran if step["name"] == "mm" and not step["gradient"]]
    (row,) = (row for row in rows if row["step"] == "mm" and "gradient" not in row["line"])
    total, floor = (sum(step[key] for step in forward) for key in ("seconds", "floor_seconds"))
    assert (row["count"], row["module"]) == ("12", "layers.*.project")
    assert seconds(row["time"]) == pytest.approx(total, rel=0.01)
    assert float(row["vs floor"][:-1]) == pytest.approx(total / floor, abs=0.5)
    page.sort_by("count")
    counts = [int(row["count"]) for row in page.rows() if row["count"]]
    assert counts == sorted(counts, reverse=True) and counts[0] > counts[-1]
    page.sort_by("count")
    assert [int(row["count"]) for row in page.rows() if row["count"]] == counts[::-1]


def test_the_line_that_costs_most_needs_no_click_and_its_step_one(page, training):
    document, by_line = training.document, Counter()
    for step in (step for step in document["steps"] if step["calls"]):
        for call in (calls := step.get("main_calls", step["calls"])):
            by_line[document["calls"][call]["line"]] += step["seconds"] / len(calls)
    text = document["lines"][by_line.most_common(1)[0][0]]["text"]
    page.open(training.path)
    assert page.text("#costliest pre") == text
    page.click("Show it")
    assert text in page.texts("#details .source pre") and page.chosen() >= 0
    page.click("Time by line")
    assert page.rows()[0]["source"] == text


def test_a_stored_dump_from_a_gpu_with_its_profile(page, tmp_path):
    """It is of three MLP blocks in fp32, run lazily on an H200 with torch 2.11."""
    document = json.loads((DATA / "dump-from-an-h200.json").read_text())
    dump(document, tmp_path / "page.html")
    page.open(tmp_path / "page.html")
    idle, product, *_ = rows = check_the_table_of_times(page, document)
    assert (idle["step"], idle["share"]) == ("GPU idle", "75.3%")
    assert (product["step"], product["count"], product["module"]) == ("mm", "3", "*.up")
    assert float(product["vs floor"][:-1]) == pytest.approx(1.3, abs=0.05)
    assert sum(int(row["count"] or 0) for row in rows) == len(document["steps"])
    assert "The GPU was idle for 2.01 ms (75.3%)" in page.text("#details")
    assert page.text("#costliest pre").startswith("return x + self.down(")


def test_a_kernel_that_no_step_explains_has_a_row(page, training, tmp_path):
    profile = {"device": "gpu", "seconds": 8, "idle_seconds": 2}
    profile["other"] = [{"name": "a_kernel_in_a_graph", "count": 3, "seconds": 4}]
    dump(training.document | {"profile": profile}, tmp_path / "page.html")
    page.open(tmp_path / "page.html")
    assert [(row["step"], row["share"]) for row in page.rows()[:2]] == [
        ("a_kernel_in_a_graph", "50.0%"),
        ("GPU idle", "25.0%"),
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("replay", [False, True])
def test_a_dump_from_a_gpu_with_its_profile(page, program, tmp_path, replay):
    net, x = program["Net"]().cuda(), torch.ones(4, 8, device="cuda")

    def run():
        with torch.no_grad(), ruda_fusion.fuse(lines=True, replay=replay) as context:
            for _ in range(5):
                net(x).sum().item()
        return context

    run()
    with torch.profiler.profile() as profile:
        context = run()
    _, path, document = dumped(context, tmp_path / "gpu", profile)
    assert bool(context.stats.cuda_graphs) == replay
    timed = Counter(step["kind"] for step in document["steps"] if step.get("seconds"))
    assert timed["kernel"] == sum(step["kind"] == "kernel" for step in document["steps"])
    assert timed["library"] == (0 if replay else 60)
    page.open(path)
    rows = page.rows() if replay else check_the_table_of_times(page, document)
    (idle,) = (seconds(row["time"]) for row in rows if row["step"] == "GPU idle")
    assert 0 < idle < document["profile"]["seconds"]


def test_what_to_change(page, training):
    page.open(training.path, "#tab=costs")
    rows = page.rows()
    assert len(rows) == len(training.document["costs"]) > 22
    reads = [row["advice"] for row in rows if row["op"] == "item"]
    assert len(reads) == 22 and all("Keep the value in a tensor" in own for own in reads)
    (forward,) = (row for row in rows if row["op"] == "frexp")
    (backward,) = (row for row in rows if row["op"] == "polygamma" and "gradient" in row["line"])
    (draw,) = (row for row in rows if row["op"] == "rand_like")
    assert "Write it with ops that fuse" in forward["advice"]
    assert (backward["advice"], draw["advice"]) == ("", "")
    assert re.search(r"gradient\s+return .*polygamma\(", backward["line"])
    page.find(f"tbody tr:nth-child({rows.index(backward) + 1})").click()
    assert training.document["steps"][page.chosen()]["name"] == "polygamma"
    assert re.search(r"the gradient of .*\s+return .*polygamma\(", page.text("#details"))


def test_what_replays(page, serving):
    page.open(serving.path)
    assert "recorded for replay" in page.text("#notices")
    page.click("Replays")
    quiet, chatty = sorted(page.rows(), key=lambda row: row["call"])
    assert (quiet["call"].split()[0], chatty["call"].split()[0]) == ("Block", "Chatty")
    assert (quiet["replays"], quiet["recordings"], quiet["not replayed"]) == ("4", "1", "2")
    assert (chatty["replays"], chatty["not replayed"]) == ("0", "6")
    assert re.search(r'5 . it calls print\s.*:\d+\s+print\("called"\)\s+Move', chatty["why not"])
    page.click("Block")
    assert serving.document["steps"][page.chosen()]["plan"] == 0
    assert "replay of Block" in page.texts(".replay > .frame-bar")


def test_moving_around(page, training):
    page.open(training.path)
    assert min(page.each(".node text", "own.getBoundingClientRect().height")) >= 12
    width = page.box(STEP_NODES)["width"]
    page.find("#zoom-in").click()
    assert page.box(STEP_NODES)["width"] == pytest.approx(1.25 * width, abs=1)

    def mouse():
        return selenium.ActionChains(page.driver, duration=0)

    viewport, before = page.find("#viewport"), page.box(STEP_NODES)["top"]
    mouse().drag_and_drop_by_offset(viewport, 0, -120).perform()
    assert page.box(STEP_NODES)["top"] == pytest.approx(before - 120, abs=1)
    assert page.texts(".node.chosen") == []
    origin = selenium.common.actions.wheel_input.ScrollOrigin.from_element(viewport)
    mouse().key_down(Keys.CONTROL).scroll_from_origin(origin, 0, 100).key_up(Keys.CONTROL).perform()
    page.settle()
    assert page.text("#zoom-reset") == "100%"

    overview = page.box("#overview")
    mouse().move_to_element_with_offset(
        page.find("#overview"), 0, overview["height"] / 4
    ).click().perform()
    page.settle()
    window = page.box("#window")
    middle = (window["top"] + window["height"] / 2 - overview["top"]) / overview["height"]
    assert middle == pytest.approx(0.75, abs=0.02) and 0.5 < page.scroll() < 0.75
    pixels = "own.getContext('2d').getImageData(0, 0, own.width, own.height).data"
    assert page.each("canvas", f"{pixels}.slice(-2e4).some((value) => value)") == [True]
    page.find("#zoom-fit").click()
    assert page.each("#viewport", "own.scrollWidth - own.clientWidth") == [0]


def test_search_finds_a_module_in_the_right_copy(page, training):
    page.open(training.path)
    page.press("/s.7.p")
    assert page.chosen() == step_of(training.document, "mm", "Net.layers.7.project")
    assert "layers.7.project (Linear)" in page.text("#details")
    assert page.each("select", "own.value")[0] == "copy 8, from layers.7"
    assert page.text("#found") == "1 of 3 found"
    found = []
    for _ in range(3):
        page.press(Keys.ENTER)
        found.append(training.document["steps"][page.chosen()])
    assert [step["gradient"] for step in found] == [True, True, False]
    assert {step["module"] for step in found} == {found[0]["module"]}
    for words, count in (
        ("layers.1.", 3),
        ("linear", 35),
        ("POLYGAMMA(171, (x", None),
        ("nothing", 0),
    ):
        page.run("location.hash = arguments[0]", f"q={words}")
        page.settle()
        number = int(page.text("#found").split()[0])
        assert number > 2 if count is None else number == count


def test_each_copy_has_its_own_sizes_and_every_step_is_drawn(page, training, serving):
    first = step_of(training.document, "fused_tanh_mul", "Net.layers.0")
    page.open(training.path, f"#step={first}")
    assert "float32[4, 9]" in page.text("#details dl")
    before = page.texts(f"{STEP_NODES}.chosen text")
    page.find("select").send_keys(Keys.END)
    assert page.chosen() == step_of(training.document, "fused_tanh_mul", "Net.layers.10")
    assert "float32[4, 19]" in page.text("#details dl")
    after = page.texts(f"{STEP_NODES}.chosen text")
    assert [(own[1].split(",")[0], own[2]) for own in (before, after)] == [
        ("432 B", "Net.layers.0"),
        ("912 B", "Net.layers.10"),
    ]
    page.open(training.path, "#q=a random draw")
    page.find("#search").send_keys(Keys.ENTER)
    assert page.texts(f"{STEP_NODES}.eager.match text")[0] == "rand_like"
    assert {"generated kernel", "library call", "ran in PyTorch"} < set(page.texts("#legend li"))

    # Each replay has its own sizes too, and the keys pass through every step.
    page.open(serving.path)
    page.find("#viewport").send_keys(Keys.DOWN)
    results = []
    for at, step in enumerate(serving.document["steps"]):
        assert page.chosen() == at
        if step["name"] == "mm":
            results += re.findall(r"float32\[(\d), 9\]", page.text("#details dl"))
        page.press(Keys.DOWN)
    assert results == ["3", "5", "6", "7", "8"]


def test_back_focus_and_links(page, training):
    page.open(training.path)
    page.find(f"{STEP_NODES}.kernel").click()
    first = page.chosen()
    page.find("#next").send_keys(Keys.ENTER)
    page.press(Keys.ENTER)
    assert (page.chosen(), page.focus()) == (first + 2, "next")
    page.find("#details dd a").send_keys(Keys.ENTER)
    assert (page.chosen(), page.focus()) == (first + 1, "mm")
    page.press("/polygamma")
    far, link = page.chosen(), page.driver.current_url
    assert page.focus() == "search"
    for step in first + 1, first + 2, first + 1, first:
        page.driver.back()
        page.settle()
        assert page.chosen() == step
    assert page.each("#search", "own.value") == [""]
    page.open(training.path, link[link.index("#") :])
    assert page.chosen() == far
    assert page.each("#permalink", "own.hash") == [f"#step={far}"]
    page.open(training.path, "#step=99999&tab=constructor")
    assert page.text("#details h2") == "Summary"


def test_a_click_shows_a_kernel_and_the_programs_text_stays_text(page, training):
    page.open(training.path)
    page.find(f".repeat {STEP_NODES}.kernel").click()
    details = page.text("#details")
    for words in ("ends at: mm", "432 B", "= tanh(", "def fused_tanh_mul", f"<!-- {MARKUP}"):
        assert words in details
    assert page.texts(".pair > :first-child .chosen text") == ["tanh", "mul"]
    assert page.run("return document.images.length") == 0


def test_a_dump_of_the_first_release_and_an_empty_one_open(page, tmp_path):
    old = json.loads((Path(__file__).parents[1] / "data/dump-1-released.json").read_text())
    for suffix in ".txt", ".svg", ".dot", ".html":
        dump(old, tmp_path / f"old{suffix}")
    page.open(tmp_path / "old.html", "#step=0")
    assert [row["step"] for row in page.rows()] == ["fused_mul_relu", "mm", "lgamma"]
    assert "ends at: mm" in page.text("#details")
    page.click("What to change")
    assert [row["op"] for row in page.rows()] == ["lgamma"]
    ruda_fusion.fuse().dump(tmp_path / "empty.html")
    page.open(tmp_path / "empty.html")
    assert "Nothing ran" in page.text("#details")


def test_a_notebook_shows_a_context(page, serving, tmp_path):
    assert ruda_fusion.fuse()._repr_html_() is None
    (tmp_path / "notebook.html").write_text(serving.context._repr_html_(), encoding="utf-8")
    page.open(tmp_path / "notebook.html")
    page.driver.switch_to.frame(0)
    page.click("Show it")
    page.find("#search").send_keys("x + 1")
    assert serving.document["steps"][page.chosen()]["name"] == "fused_tanh_mul_add"
    assert page.driver.current_url.partition("?")[0].endswith("notebook.html")
