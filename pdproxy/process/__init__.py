"""The proxy as a process: its signals, its workers and its garbage collection."""
