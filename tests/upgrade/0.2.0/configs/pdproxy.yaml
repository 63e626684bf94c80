# One model on two prefill and two decode engines. Every setting is in docs/configuration.md.
#   pdproxy serve --config config/pdproxy.yaml
engine: vllm
prefill:
  - http://127.0.0.1:8100
  - http://127.0.0.1:8101
decode:
  - http://127.0.0.1:8200
  - http://127.0.0.1:8201

ttft_target: 5
tpot_target: 0.05
# For several replicas:
# redis_url: redis://127.0.0.1:6379/0
