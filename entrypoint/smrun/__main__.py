"""`python -m smrun`."""

import sys

from smrun.cli import main

sys.exit(main())
