"""Converts a document to a networkx graph."""

from typing import Any

import networkx as nx

from ruda_fusion.report.document import Document


def to_networkx(document: Document, fused: bool) -> "nx.DiGraph[int]":
    """Return the graph of the document's steps if `fused`, and else of its calls.

    Nodes have the numbers and keys that they have in the JSON, with lines, modules and sources
    filled in.
    """
    graph: nx.DiGraph[int] = nx.DiGraph(**document["stats"])
    for at, node in enumerate(document["steps" if fused else "calls"]):
        details: dict[str, Any] = {key: value for key, value in node.items() if key != "inputs"}
        for key, table in ("line", "lines"), ("main_line", "lines"), ("module", "modules"):
            if node.get(key) is not None:
                details[key] = document[table][node[key]]
        if "kernel" in node:
            details["source"] = document["kernels"][node["kernel"]]["source"]
        graph.add_node(at, **details)
        graph.add_edges_from((source, at) for source in node["inputs"])
    return graph
