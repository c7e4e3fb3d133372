"""Which recorder serves: the native one once it is built, and until then the portable one."""

import warnings
from collections.abc import Callable

from ruda_fusion.engine.engine import Oracle, Recorder
from ruda_fusion.engine.environment import raw_recorder, recorder_named
from ruda_fusion.engine.native import NativeRecorder
from ruda_fusion.engine.native.build import Build, Unavailable
from ruda_fusion.engine.portable.recorder import PortableRecorder


def setting() -> str:
    return recorder_named(raw_recorder())


def prepare(progress: Callable[[str], None]) -> tuple[str, str]:
    """Build the native recorder now, if it is wanted. Returns which will serve, and why."""
    if setting() == "python":
        return "python", "because RUDA_FUSION_RECORDER says so"
    try:
        build = Build()
        build.forget_failure()
        if not build.path.exists():
            progress("building the native recorder, once")
        build.load(wait=True)
    except Unavailable as why:
        return "python", f"because {why}"
    return "native", f"from {build.path}"


class Choice:
    def __init__(self, oracle: Oracle) -> None:
        self.portable = PortableRecorder(oracle)
        self.native: NativeRecorder | None = None
        self.oracle = oracle
        self._build: Build | None = None
        self._given_up = False

    def forget_plans(self) -> None:
        """As in a new process. After earlier sizes, new ones would become symbols."""
        self.oracle.plans.forget()
        if self.native:
            self.native.forget()

    def recorder(self, wait: bool) -> Recorder:
        chosen = recorder_named(raw_recorder())
        if chosen == "python" or (chosen == "auto" and self._given_up and self.native is None):
            return self.portable
        if self.native is None:
            try:
                self._build = self._build or Build()
                module = self._build.load(wait or chosen == "native")
            except Unavailable as why:
                self._build = None
                if chosen == "native":
                    raise RuntimeError(f"the native recorder is unavailable: {why}") from None
                self._given_up = True
                warnings.warn(
                    f"ruda_fusion records in Python, which slows most models down, because {why}",
                    stacklevel=5,
                )
                return self.portable
            self.native = NativeRecorder(module, self.oracle) if module else None
        return self.native or self.portable
