# Two llama-server processes with the same --slot-save-path. See docs/engines.md.
engine: llamacpp
prefill: [http://127.0.0.1:8100]
decode: [http://127.0.0.1:8200]
