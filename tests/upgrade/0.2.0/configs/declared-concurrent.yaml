# A declared handshake whose legs go at once. This one spells out SGLang's. See docs/handshakes.md.
engine: declared
handshake:
  order: concurrent
  prefill:
    one_token: false  # It stops after one token by itself.
    set: &room
      bootstrap_host: <prefill.host>
      bootstrap_port: <prefill.bootstrap_port>
      bootstrap_room: <number>
  decode:
    set: *room
  private_fields: [bootstrap_host, bootstrap_port, bootstrap_room]
  health_path: /ready
  serves_whole: false

prefill:
  - {url: http://127.0.0.1:8100, bootstrap_port: 8998}
decode: [http://127.0.0.1:8200]
