"""Checks whether a fused call gave eager's results. docs/command.md defines the statuses."""

import contextlib
import functools
import inspect
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ruda_fusion.cli.bench import distance
from ruda_fusion.cli.bench.workload import Built, Workload, leaves, tensors

Status = Literal["exact", "close", "unchecked", "differs"]
_BEST_FIRST: tuple[Status, ...] = ("exact", "close", "unchecked", "differs")
_HALVES = (torch.float16, torch.bfloat16)
# These may round fp32 operands to TF32, which turns a last bit of an operand into a larger error.
_LIBRARIES: tuple[Any, ...] = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
# With fewer elements than this, the ratio of our error to eager's is too noisy to judge by.
_MIN_ELEMENTS_FOR_A_RATIO = 64


@dataclass(frozen=True)
class Verdict:
    """The outcome of comparing results with eager's, and a sentence that explains it."""

    status: Status
    detail: str


def worst(*verdicts: Verdict) -> Verdict:
    return max(verdicts, key=lambda verdict: _BEST_FIRST.index(verdict.status))


def observe(built: Built, result: Any, copy: bool = True) -> list[Tensor | str]:
    """Return the values to compare after a call: its result, its arguments and `fn.observe()`.

    Without `copy`, the values are valid only as long as nothing writes to those tensors.
    """
    fn, args = built
    extra = fn.observe() if hasattr(fn, "observe") else ()
    seen: list[Tensor | str] = []
    for leaf in leaves((result, args, extra)):
        if isinstance(leaf, Tensor):
            dense = leaf.detach().to_dense()
            seen.append(dense.clone() if copy else dense)
        elif isinstance(leaf, float):  # It came from `.item()`, so it is only as exact as fp32.
            seen.append(torch.tensor(leaf, dtype=torch.float32))
        elif isinstance(leaf, (np.ndarray, np.generic)) and leaf.dtype.kind in "biufc":
            seen.append(torch.from_numpy(np.array(leaf)))
        elif isinstance(leaf, (int, str)):
            seen.append(repr(leaf))
    return seen


class Checker:
    """Compares results with eager's. It runs the workload again only to explain a difference.

    With `exact`, a result must have eager's bits, unless eager does not repeat its own.
    """

    def __init__(
        self, workload: Workload, eager: list[Tensor | str], exact: bool, copy: bool = True
    ) -> None:
        self._workload = workload
        self._eager = eager
        self._exact = exact
        self._copy = copy

    def judge(self, fused: list[Tensor | str]) -> Verdict:
        """Return the worst verdict over the values that `observe` gave for a fused call."""
        if len(fused) != len(self._eager):
            return Verdict("differs", f"{len(fused)} values in place of {len(self._eager)}")
        if not fused:
            return Verdict("unchecked", "no result to compare, and a dropped one is not computed")
        verdicts = [self._judge_value(index, got) for index, got in enumerate(fused)]
        return worst(*verdicts)

    def _judge_value(self, index: int, got: Tensor | str) -> Verdict:
        want = self._eager[index]
        if distance.identical(got, want):
            return Verdict("exact", "equal to eager's bit for bit")
        if self._exact and distance.identical(self._rerun_value(index), want):
            return Verdict("differs", f"value {index} is not eager's bit for bit")
        near, detail = self._near(index, got)
        if near:
            return Verdict("close", detail)
        again = self._rerun_value(index)
        if not distance.identical(again, want) and not self._near(index, again)[0]:
            return Verdict("unchecked", "eager does not repeat its own results")
        return Verdict("differs", f"value {index}: {detail}")

    def _near(self, index: int, got: Tensor | str) -> tuple[bool, str]:
        """Return whether a value is close enough to eager's, and an explanation."""
        want = self._eager[index]
        if isinstance(got, str) or isinstance(want, str):
            return False, f"{str(got)[:40]} in place of {str(want)[:40]}"
        if mismatch := distance.mismatch(got, want):
            return False, mismatch
        if distance.all_close(got, want):
            return True, "within torch.testing.assert_close's tolerance"
        error = distance.relative_error(got, want)
        detail = f"off by {error.rms:.1e} in RMS and {error.worst:.1e} at worst, relative to eager"
        if want.dtype not in _HALVES and error.within(want.dtype):
            return True, detail
        if want.numel() >= _MIN_ELEMENTS_FOR_A_RATIO and self._fp32_run is not None:
            truth = self._fp32_run[index]
            is_finer = want.dtype in _HALVES or not distance.identical(truth, want)
            if isinstance(truth, Tensor) and truth.shape == want.shape and is_finer:
                return distance.no_worse_than_eager(got, want, truth)
        return error.within(self._eager_rerun[1] or want.dtype), detail

    def _rerun_value(self, index: int) -> Tensor | str:
        again = self._eager_rerun[0]
        return again[index] if index < len(again) else "nothing"

    @functools.cached_property
    def _eager_rerun(self) -> tuple[list[Tensor | str], torch.dtype | None]:
        """The values of a second eager run, and the coarsest float type that it computed in."""
        fn, args = built = self._workload.fresh()
        with _FloatTypeTracker() as seen:
            result = fn(*args)
        coarsest = max(seen.dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=None)
        return observe(built, result, self._copy), coarsest

    @functools.cached_property
    def _fp32_run(self) -> list[Tensor | str] | None:
        """The values of a run with neither 16-bit floats nor TF32, if one can be made."""
        fn, args = self._workload.fresh()
        weights = [
            weight
            for module in _modules_of(fn, args)
            for weight in (*module.parameters(), *module.buffers())
            if weight.dtype in _HALVES
        ]
        has_halves = weights or any(tensor.dtype in _HALVES for tensor in tensors(args))
        if not has_halves and self._eager_rerun[1] is not torch.float32:
            return None
        args = tree_map_only(Tensor, lambda t: t.float() if t.dtype in _HALVES else t, args)
        with contextlib.ExitStack() as restore:
            for library in _LIBRARIES:
                if library.fp32_precision == "tf32":
                    restore.callback(setattr, library, "fp32_precision", "tf32")
                    library.fp32_precision = "ieee"
            for weight in weights:
                restore.callback(setattr, weight, "data", weight.data)
                weight.data = weight.data.float()
            try:
                seen = observe((fn, args), fn(*args), self._copy)
            except RuntimeError:
                # The workload holds 16-bit tensors that we did not find, or fp32 does not fit.
                return None
        return seen if len(seen) == len(self._eager) else None


def _modules_of(fn: Any, args: tuple[Any, ...]) -> list[nn.Module]:
    """Return the modules among a function, its object, its arguments and the names it uses."""
    reachable = [fn, getattr(fn, "__self__", None), *leaves(args)]
    if inspect.isfunction(fn):
        names = inspect.getclosurevars(inspect.unwrap(fn))
        reachable += [*names.nonlocals.values(), *names.globals.values()]
    return [value for value in reachable if isinstance(value, nn.Module)]


class _FloatTypeTracker(TorchDispatchMode):
    """Collects the float types of all ops' results. Under autocast the output's type misleads."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.dtypes.update(t.dtype for t in tensors(result) if t.dtype in distance.RMS_LIMITS)
        return result
