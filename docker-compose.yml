# Redis, two replicas behind HAProxy, and simulated engines. See docs/deploy.md.
name: pdproxy

x-pdproxy: &pdproxy
  build: .
  init: true
  read_only: true
  tmpfs: [/tmp]
  restart: unless-stopped

x-replica: &replica
  <<: *pdproxy
  command: pdproxy serve --config /etc/pdproxy/pdproxy.yaml
  volumes: ["./config/compose/pdproxy.yaml:/etc/pdproxy/pdproxy.yaml:ro"]
  environment:
    PDPROXY_ADMIN_TOKEN: ${ADMIN_TOKEN:-}
    PDPROXY_API_KEYS: ${API_KEYS:-}
  stop_grace_period: 610s # A little longer than drain_timeout_s.
  depends_on: [redis]

services:
  balancer:
    image: haproxy:3.0-alpine
    command: haproxy -db -f /etc/haproxy/haproxy.cfg
    volumes: ["./config/compose/haproxy.cfg:/etc/haproxy/haproxy.cfg:ro"]
    ports: ["127.0.0.1:8000:8000"]
    restart: unless-stopped
    depends_on: [replica-1, replica-2]

  replica-1:
    <<: *replica
    ports: ["127.0.0.1:29001:29000"]
  replica-2:
    <<: *replica
    ports: ["127.0.0.1:29002:29000"]

  redis:
    image: redis:7-alpine
    # Replicas rebuild the ledger after a restart, so nothing goes to disk.
    command: [redis-server, --bind, 0.0.0.0, --port, "6379", --save, "", --maxmemory, 512mb]
    restart: unless-stopped

  prefill-1:
    <<: *pdproxy
    command: pdsim engine --role prefill --host 0.0.0.0 --port 8000 --advertised-host prefill-1
  prefill-2:
    <<: *pdproxy
    command: pdsim engine --role prefill --host 0.0.0.0 --port 8000 --advertised-host prefill-2
  decode-1:
    <<: *pdproxy
    command: pdsim engine --role decode --host 0.0.0.0 --port 8000
  decode-2:
    <<: *pdproxy
    command: pdsim engine --role decode --host 0.0.0.0 --port 8000
