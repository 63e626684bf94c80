# Beside one decode engine, behind a scheduler that sends x-prefiller-host-port.
host: 0.0.0.0
port: 8000
decode: [http://127.0.0.1:8200]
allowed_prefills: ["10.244.0.0/16:8000"]
# Without a scheduler, replace the line above with:
# prefill: [dns+http://prefill:8000]
