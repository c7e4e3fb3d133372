import sys

from tests.differential.fuzz.command import main

sys.exit(main())
