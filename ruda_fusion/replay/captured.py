"""The calls of a captured function: replay one that fits, or else record, or else fuse."""

from typing import Any

from ruda_fusion.environment import is_disabled
from ruda_fusion.replay import budget
from ruda_fusion.replay.base import Standalone, obstacle
from ruda_fusion.replay.site import Arguments, CallSite, Function, Keywords
from ruda_fusion.replay.variant import Variant
from ruda_fusion.trace.events import Callee


class CapturedSite(Standalone, CallSite):
    """A call site that the user has asked for. So it records from the first call, however small."""

    _repayment = 1 / 4

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the options, and none of the history."""
        options = self._options.backend, self._options.numerics, self._options.verify
        return type(self), options, {"callee": Callee(self.callee.name)}

    def call(self, function: Function, args: Arguments, kwargs: Keywords) -> Any:
        if is_disabled():
            return function(*args, **kwargs)
        if not (reason := obstacle()):
            variant, outcome = self._replay(function, args, kwargs)
            if variant and self._options.verify:
                return self._run_as(variant, outcome, function, args, kwargs)
            if variant:
                return outcome
            account = self._budget.account_for(budget.kind_of(args, kwargs))
            if not (reason := self._budget.charge(account)):
                return self._record(function, args, kwargs, account, missed=outcome)
            self._drop_unproven(account)
        self._count_reason(reason)
        with self._context:
            return function(*args, **kwargs)

    def _add(self, variant: Variant) -> None:
        super()._add(variant)
        if history := variant.recording.history:
            history.backward.journals.append(self._journal)

    def _keep(self, variants: list[Variant]) -> None:
        super()._keep(variants)
        self._stats.variants = len(self._variants)
