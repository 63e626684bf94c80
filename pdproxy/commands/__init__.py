"""The commands that talk to a running proxy: `status`, `drain` and `explain`."""
