"""From LLVM IR to an object file. Workers run this too, so it imports nothing of the package's."""

import functools
import re
import threading
from typing import Any

# A processor in LLVM's terms: its triple, its name and its features.
Processor = tuple[str, str, str]

# Cached objects are filed under this number. Raise it when this file makes other code of a kernel.
REVISION = 3

# The bytes of instructions that LLVM can get wrong, by the feature that brings them. A kernel that
# has such bytes is compiled again without the feature.
_SUSPECTS = {
    # LLVM 22 shortens two instructions to one `movmsk`, also where that cannot name their register
    # or where their mask is still needed (llvm-project, 191304 and 198197). One kernel in a hundred
    # has these bytes.
    "avx512vl": re.compile(rb"(\xc5.|\xc4..)[\x50\xd7]", re.DOTALL),
    # A masked `vpternlog` that reads memory may get the truth table of another order of operands
    # (llvm-project, 157929). A selection of a `copysign` can become one.
    "avx512f": re.compile(
        rb"\x62[%b].[^%b]\x25[\x00-\xbf]"
        % (re.escape(bytes(range(3, 256, 8))), re.escape(bytes(range(0, 256, 8)))),
        re.DOTALL,
    ),
}

# All of llvmlite's modules share one LLVM context, so only one thread may use it at a time.
lock = threading.Lock()


@functools.cache
def import_compiler() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def compile_for(machine: Processor, source: Any) -> bytes:
    """Return the kernel as an object file."""
    triple, name, features = machine
    with lock:
        target = target_for(machine)
        image = target.emit_object(optimised(source.text, target))
    for feature, suspect in _SUSPECTS.items():
        if f"+{feature}" in (listed := features.split(",")) and suspect.search(image):
            # The last word on a feature holds, and a later one that implies it would bring it back.
            others = [own for own in listed if own != f"+{feature}"]
            return compile_for((triple, name, ",".join([*others, f"-{feature}"])), source)
    return image


def target_for(machine: Processor) -> Any:
    triple, name, features = machine
    target = import_compiler().Target.from_triple(triple)
    return target.create_target_machine(name, features, opt=2, jit=True)


def optimised(text: str, target: Any) -> Any:
    llvm = import_compiler()
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(target.target_data)
    module.verify()
    # Only -O3 moves a loop-invariant mask out of its loop (loop unswitching).
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.loop_interleaving = options.slp_vectorization = True
    passes = llvm.create_pass_builder(target, options)
    passes.getModulePassManager().run(module, passes)
    return module
