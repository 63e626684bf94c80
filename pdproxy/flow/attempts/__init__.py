"""The kinds of attempt on a pool. A handshake gets its kind by what it does, never by its name."""
