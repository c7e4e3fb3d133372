"""What llvmlite says of this machine, and the loading of kernels. It is imported on first use."""

import functools
from typing import Any, NamedTuple

from ruda_fusion.codegen.backend import Obstacle, Source
from ruda_fusion.codegen.llvm import library, objects

MIN_LLVM_VERSION = 20
# Without these features, an FMA or a cast to fp16 would call a runtime library.
_NEEDED_ON_X86 = ("avx2", "fma", "f16c")
_UPGRADE = "pip install --upgrade --force-reinstall llvmlite"
_NUMPY = "there is nothing to install, and the numpy backend serves in its place"


class Machine(NamedTuple):
    """A processor to compile for, in LLVM's terms."""

    triple: str
    cpu: str
    features: str


@functools.cache
def _llvm() -> Any:
    binding = objects.import_compiler()
    for symbol, address in library.symbols().items():
        binding.add_symbol(symbol, address)
    return binding


def version() -> str:
    return f"LLVM {_llvm().llvm_version_info}, revision {objects.REVISION}"


@functools.cache
def host() -> Machine:
    llvm = _llvm()
    features = llvm.get_host_cpu_features().flatten()
    return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def has_feature(name: str) -> bool:
    return f"+{name}" in host().features.split(",")


@functools.cache
def vector_bytes() -> int:
    return 64 if has_feature("avx512f") else 32 if has_feature("avx2") else 16


@functools.cache
def unsupported() -> Obstacle | None:
    """Return why this backend cannot run on this machine, or None if it can."""
    try:
        llvm = _llvm()
    except ModuleNotFoundError:
        return Obstacle("llvmlite is not installed", "pip install llvmlite")
    except (ImportError, OSError) as error:
        return Obstacle(f"llvmlite does not load: {error}", _UPGRADE)
    if llvm.llvm_version_info[0] < MIN_LLVM_VERSION:
        return Obstacle("it needs llvmlite 0.45 or later", _UPGRADE)
    triple = host().triple
    if triple.startswith("x86_64"):
        lacking = [name for name in _NEEDED_ON_X86 if not has_feature(name)]
        return Obstacle(f"this processor lacks {', '.join(lacking)}", _NUMPY) if lacking else None
    is_arm = triple.startswith(("aarch64", "arm64"))
    return None if is_arm else Obstacle("it needs x86-64 or AArch64", _NUMPY)


def assembly(machine: Machine, source: Source) -> str:
    with objects.lock:
        target = objects.target_for(machine)
        return target.emit_assembly(objects.optimised(source.text, target))


def load(image: bytes, symbol: str) -> tuple[object, int]:
    """Load an object file. Return the owner that keeps it in memory, and the symbol's address."""
    llvm = _llvm()
    with objects.lock:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), objects.target_for(host()))
        engine.add_object_file(llvm.ObjectFileRef.from_data(image))
        engine.finalize_object()
        return engine, engine.get_function_address(symbol)
