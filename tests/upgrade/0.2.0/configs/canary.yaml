# An engine upgrade: one session in twenty tries the new version, and KV never passes between versions.
# Edit the weights while it runs.
groups:
  stable: 95
  canary: 5
prefill:
  - {url: "http://prefill-1:8000", group: stable}
  - {url: "http://prefill-2:8000", group: canary}
decode:
  - {url: "http://decode-1:8000", group: stable}
  - {url: "http://decode-2:8000", group: canary}
