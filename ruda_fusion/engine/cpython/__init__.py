"""All that the package knows of CPython's internals. To support a new Python, start here.

- `bytecode.py` says what each instruction does, in terms that are the same for every version.
- `reports.h` has Python report those instructions as they run, `tracer.h` hands them on, and
  `frames.c` reads their operands.
- `builtins.h` and `redirect.py` put a wrapper inside a function that is written in C.
"""
