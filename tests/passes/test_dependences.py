import itertools
import random

import networkx as nx

from ruda_fusion.passes.analysis import dependences
from ruda_fusion.passes.analysis.dependences import Dependences


def has_detour(graph, a, b):
    return any(nx.has_path(graph, key, b) for key in graph.successors(a) if key != b)


def test_it_agrees_with_a_full_search_while_nodes_merge():
    rng, merges = random.Random(0), 0
    for _ in range(20):
        own = Dependences()
        for key in range(14):
            own.add(key, [other for other in own.graph if rng.random() < 0.2])
            pairs = list(itertools.permutations(own.graph, 2))
            for a, b in pairs:
                is_between = has_detour(own.graph, a, b) or has_detour(own.graph, b, a)
                assert own.may_lie_between(a, b) == is_between
            if pairs and not own.may_lie_between(*(pair := rng.choice(pairs))) and key % 2:
                own.merge(*pair)
                merges += 1
    assert merges > 50


def test_a_search_that_gives_up_keeps_the_nodes_apart(monkeypatch):
    own = Dependences()
    for key in range(20):
        own.add(key, [key - 2] if key > 1 else [])
    assert not own.may_lie_between(0, 19)
    monkeypatch.setattr(dependences, "MAX_SEARCH", 4)
    assert own.may_lie_between(0, 19) and not own.may_lie_between(18, 19)
