"""Let the kernels of one trace share their code if they differ only in some sizes.

The layers of a network often do. The sizes that differ then become arguments, and all the others
stay constants, so a shared kernel is as specialised as its users allow. Any size may be an
argument, so a bad choice here would cost only time.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from ruda_fusion.codegen.backend import Source
from ruda_fusion.ir.graph import Kernel

# It emits a kernel, given `KernelArguments.varied`.
Emit = Callable[[Kernel, Collection[int] | None], Source]


def emit_shared(kernels: Sequence[Kernel], emit: Emit) -> list[Source]:
    """A source for each kernel."""
    sources = [emit(kernel, ()) for kernel in kernels]
    for group in _alike(kernels, sources, emit):
        columns = zip(*(sources[at].arguments.sizes for at in group), strict=False)
        if varied := {position for position, own in enumerate(columns) if len(set(own)) > 1}:
            general = {at: emit(kernels[at], varied) for at in group}
            replaced = defaultdict[str, set[str]](set)
            for at, source in general.items():
                replaced[source.text].add(sources[at].text)
            for at, source in general.items():
                sources[at] = source if len(replaced[source.text]) > 1 else sources[at]
    return sources


def _alike(kernels: Sequence[Kernel], sources: Sequence[Source], emit: Emit) -> list[list[int]]:
    """The positions of the kernels, grouped by their text without its sizes."""
    rivals = defaultdict[tuple[str, int], dict[str, list[int]]](dict)
    for at, source in enumerate(sources):
        if source.arguments.sizes:
            rivals[source.name, len(source.arguments.sizes)].setdefault(source.text, []).append(at)
    groups = defaultdict[str, list[int]](list)
    for texts in rivals.values():
        for twins in texts.values() if len(texts) > 1 else ():
            groups[emit(kernels[twins[0]], None).text] += twins
    return list(groups.values())
