"""Finds the source of the helper functions that a shader calls."""

import functools
import inspect
import re
from collections.abc import Collection
from importlib import resources

from ruda_fusion.codegen.backend import KernelArguments
from ruda_fusion.codegen.wgsl.functions import FUNCTIONS
from ruda_fusion.codegen.wgsl.primitives import function_name
from ruda_fusion.codegen.wgsl.values import Statements, variable
from ruda_fusion.ir.dtypes import FLOAT32

_NATIVE = "native_"


@functools.cache
def shortcut_sets() -> dict[str, list[str]]:
    """The helpers that have a faster form in `shortcuts.wgsl`, by the name of their set."""
    _, *parts = re.split(r"^// == (\w+)$", _text_of("shortcuts"), flags=re.MULTILINE)
    sets = zip(parts[::2], parts[1::2], strict=True)
    return {name: re.findall(rf"fn {_NATIVE}(\w+)", text) for name, text in sets}


def helpers_of(body: str, shortcuts: Collection[str] = ()) -> list[str]:
    """The source of each helper that the body calls, directly or not."""
    found: dict[str, str] = {}
    texts = [body]
    while texts:
        for name in {*re.findall(r"\b(\w+)\(", texts.pop())} - found.keys():
            if name in shortcuts:
                found[name] = _library()[_NATIVE + name].replace(_NATIVE, "", 1)
            elif text := _helper(name):
                found[name] = text
            texts += [found[name]] if name in found else []
    return [found[name] for name in sorted(found)]


def _text_of(name: str) -> str:
    return (resources.files(__package__) / f"{name}.wgsl").read_text()


@functools.cache
def _library() -> dict[str, str]:
    paragraphs = "\n\n".join(map(_text_of, ("library", "shortcuts"))).split("\n\n")
    named = ((re.search(r"^fn (\w+)", text, re.MULTILINE), text) for text in paragraphs)
    return {match[1]: text[match.start() :].strip() + "\n" for match, text in named if match}


@functools.cache
def _helper(name: str) -> str | None:
    """A function of the WGSL files, or one of `FUNCTIONS` printed as WGSL, or else None."""
    op = next((op for op in FUNCTIONS if function_name(op) == name), None)
    if op is None:
        return _library().get(name)
    inputs = "xy"[: len(inspect.signature(FUNCTIONS[op]).parameters)]
    code = Statements(KernelArguments(lambda value: value), {})
    with code.block(f"fn {name}({', '.join(f'{own}: f32' for own in inputs)}) -> f32"):
        result = FUNCTIONS[op](*(variable(own, FLOAT32) for own in inputs))
        code.add(f"return {code.value(result)};")
    return "\n".join(code.lines) + "\n"
