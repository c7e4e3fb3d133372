"""`python -m ruda_fusion` is the `ruda-fusion` command."""

import sys

from ruda_fusion.cli import main

if __name__ == "__main__":
    sys.exit(main())
