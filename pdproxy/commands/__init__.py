"""The commands that talk to a running proxy: `status`, `drain`, `explain` and `compare`."""
