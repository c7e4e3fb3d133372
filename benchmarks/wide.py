"""The wide suite: the chains and the sweeps, by name and by group."""

from benchmarks.chains import CHAINS
from benchmarks.sweeps import SWEEPS

_BY_GROUP = CHAINS | SWEEPS
WIDE = {name: build for group in _BY_GROUP.values() for name, build in group.items()}
GROUP_OF = {name: group for group, members in _BY_GROUP.items() for name in members}
GROUPS = {
    **{group: list(members) for group, members in _BY_GROUP.items()},
    "chains": [name for name in WIDE if GROUP_OF[name] in CHAINS],
    "sweeps": [name for name in WIDE if GROUP_OF[name] in SWEEPS],
    "all": list(WIDE),
}
