# Tenants and billing. Set the three variables, then:
#   pdproxy serve --config config/tenants.yaml --prefill http://p1:8000 --decode http://d1:8000

tenants:
  product:
    keys: ["${PRODUCT_KEY}"]
    priority: 1  # Its requests go before all others in the queue.
  acme:
    keys: ["${ACME_KEY}"]  # Or sha256:HEX, which keeps the key itself off this machine.
    share: 3  # If it and `trial` both flood the queue, it gets three times as much prefill work.
    cache_salt: true  # It shares no cached prompt with anybody.
  trial:
    keys: ["${TRIAL_KEY}"]
    models: ["*-mini"]
    requests_per_minute: 60
    tokens_per_minute: 500000

# Each price is for a million tokens. The figures are made up.
currency: USD
prices:
  kimi-k2.6: {input: 1.00, cached_input: 0.10, output: 4.00}
  "*": {input: 0.20, cached_input: 0.02, output: 0.80}

# The record to bill from. /admin/usage has the running totals.
# usage_file: /var/lib/pdproxy/usage.jsonl
