"""Checks of pdsim's model against programs and measurements from elsewhere. Each prints a table."""
