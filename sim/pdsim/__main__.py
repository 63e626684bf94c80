"""Lets `python -m pdsim` stand for `pdsim`."""

from pdsim.cli import main

raise SystemExit(main())
