"""Watch one real call, instruction by instruction, to learn all that its Python reads and writes.

Only the operands of each instruction are looked at. No data flow is followed: if all that a call
read is unchanged, then so is all that it computed. Whatever is not understood ends the watch, and
the call is then never replayed.

- `watcher.py` follows the frames, and `listener.py` the instructions within one.
- `state.py` knows which objects are older than the call, and turns reads of them into guards.
- `containers.py`, `attributes.py`, `operators.py` and `calls.py` say what each operation reads and
  writes, and `special.py` does for the few C functions that need a rule of their own.
- `kinds.py` and `functions.py` list the types and the C functions that are understood.
"""
