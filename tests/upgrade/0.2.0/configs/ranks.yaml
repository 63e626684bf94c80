# Data-parallel engines. Each rank has its own cache, and becomes an endpoint such as http://prefill-1:8000@3.
prefill:
  - {url: "http://prefill-1:8000", ranks: 4}
decode:
  - http://decode-1:8000  # Its ranks are read from the engine.
