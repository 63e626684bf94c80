"""`python -m pdproxy`."""

import sys

from pdproxy.cli import main

sys.exit(main())
