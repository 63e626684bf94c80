"""KV events from the engines. Only `settings` can be imported without pyzmq."""
