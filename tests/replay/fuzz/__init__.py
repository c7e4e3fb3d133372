"""A fuzzer of Python programs: modules with random state, which changes at random between calls.

`programs.py` writes them, and `check.py` runs each as it is and captured. After every call it
compares the result, the exception and all the state. For a long run:

    python -m tests.replay.fuzz 20000 --seed 1
"""
