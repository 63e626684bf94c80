# Replicas of both versions run on this file.
port: 0
admin_port: 0
redis_wait_s: 10  # On a busy test machine, a late answer must not pass for an outage.
record_salt: the-fixtures-salt
tenants:
  acme: {keys: acme-key, cache_salt: true, tokens_per_minute: 100000000}
  trial: {keys: trial-key, requests_per_minute: 4}
prices:
  sim: {input: 1.00, cached_input: 0.10, output: 4.00}
store_responses: true
