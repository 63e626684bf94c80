# A handshake written in the config, for an engine that pdproxy does not know. See docs/handshakes.md.
# This one spells out vLLM's NIXL pull handshake, so it can be tried on stock servers.
engine: declared
handshake:
  order: sequential
  prefill:
    set:
      kv_transfer_params: {do_remote_decode: true, do_remote_prefill: false}
    headers:
      X-Request-Id: <id>
  decode:
    set:
      kv_transfer_params: <answer.kv_transfer_params>
    headers:
      X-Request-Id: <id>
  private_fields: [kv_transfer_params]
  lease_s: 30
  release: true

prefill: [http://127.0.0.1:8100]
decode: [http://127.0.0.1:8200]
