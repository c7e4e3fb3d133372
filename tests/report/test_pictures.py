"""Folding, layout and the SVG picture."""

import itertools
import random
from xml.etree import ElementTree

import pytest

from ruda_fusion.report.viewer import folding, layout
from tests.report.conftest import MARKUP

pytest.importorskip("fast_sugiyama")


def outline(names):
    def show(items):
        for repeat in (item for item in items if isinstance(item, tuple)):
            assert (
                len({"".join(names[at] for at in folding.flatten(c)) for c in repeat.copies}) == 1
            )
        return "".join(
            f"({show(item.copies[0])}){len(item.copies)}"
            if isinstance(item, tuple)
            else names[item]
            for item in items
        )

    items = folding.fold([{"name": name, "reason": "", "calls": [0]} for name in names])
    assert list(folding.flatten(items)) == list(range(len(names)))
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


def test_a_fold_does_not_reach_into_a_replay():
    steps = [{"name": "a", "reason": "", "calls": [0]} for _ in range(20)]
    for step in steps[10:]:
        step["plan"] = 0
    lazy, replay = folding.fold(steps)
    assert (len(lazy.copies), lazy.plan, replay.plan) == (10, None, 0)
    assert list(folding.flatten([replay])) == list(range(10, 20))


def test_an_edge_that_passes_a_row_takes_less_room_than_a_node():
    chain = [(at, at + 1) for at in range(5)]
    assert layout.lay_out(range(6), [*chain, (0, 5), (1, 4)]).columns < 2


def test_the_picture_is_well_formed_and_says_where_copies_differ(training):
    root = ElementTree.parse(training.path.with_suffix(".svg")).getroot()
    texts = [element.text for element in root.findall(".//{*}text")]
    assert "11 times; the sizes differ, and these are the first" in texts
    assert texts.count("tanh_mul") == 2 and "library call" in texts
    assert any(MARKUP in element.text for element in root.findall(".//{*}title"))
