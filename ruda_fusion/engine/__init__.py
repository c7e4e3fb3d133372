"""The engine: the C++ recorder and executor in `cpp/`, and the Python around them.

The C++ holds only what runs for each op or each replay. It makes no decision: whatever it has not
seen before, it asks of `callbacks.py`, which is handed the compiler, and it remembers the answer.

- `build.py`, `check.py` and `binary.py` build the C++, try it once, and load it.
- `lifecycle.py` starts it for the process.
- `kinds.py`, `calls.py`, `shape_programs.py` and `size_history.py` help to answer its questions.
- `limits.py` says when pending work can wait no longer.
- `barriers.py` guards the ways to a tensor's memory that pass no operator.
- `data_parallel.py` prepares a model that reduces its gradients among processes.
- `extensions.py` finds the C++ functions of other libraries, which get barriers too.
- `exports.py` keeps track of the memory that other libraries hold.
- `collector.py` and `interrupts.py` keep finalizers and signal handlers out of work half done.
- `executor.py` hands plans to the executor, and `reference.py` runs ops without it.
"""
