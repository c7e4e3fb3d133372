import sys

from benchmarks.processes import start_method

if __name__ == "__main__":
    start_method()  # first, so that its server imports torch while this process does

    from benchmarks.command import main

    sys.exit(main())
