"""A recorded graph with what a file adds to it: the structure of its arguments and its result."""

from dataclasses import dataclass

from torch import UntypedStorage

from ruda_fusion.replay.recording.graph import RecordedGraph, TensorRef
from ruda_fusion.replay.saved.trees import Tree


@dataclass(frozen=True)
class SavedGraph(RecordedGraph):
    """The numbers in the two trees are positions in `inputs` and in `outputs`."""

    arguments: Tree
    inputs: tuple[TensorRef, ...]
    result: Tree


# A graph, with the storage in each slot that neither an argument nor a step fills.
Saved = tuple[SavedGraph, dict[int, UntypedStorage]]
