# Replaces the simulated engines with vLLM on four GPUs. See docs/deploy.md.
#
#   MODEL=Qwen/Qwen3-8B docker compose -f docker-compose.yml -f docker-compose.gpu.yml up

x-vllm: &vllm
  image: vllm/vllm-openai:${VLLM_TAG:-v0.32.0}
  entrypoint:
    - vllm
    - serve
    - ${MODEL:?set MODEL to the model to serve}
    - --port=8000
    - --enable-prompt-tokens-details
  read_only: false
  # NIXL moves KV between GPUs through CUDA IPC, which needs the host's IPC and process namespaces.
  ipc: host
  pid: host
  volumes: ["models:/root/.cache/huggingface"]
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

services:
  prefill-1:
    <<: *vllm
    build: !reset null
    tmpfs: !reset []
    command: [--kv-transfer-config, '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}']
    environment:
      CUDA_VISIBLE_DEVICES: "0"
      VLLM_NIXL_SIDE_CHANNEL_HOST: prefill-1
      HF_TOKEN: ${HF_TOKEN:-}
  prefill-2:
    <<: *vllm
    build: !reset null
    tmpfs: !reset []
    command: [--kv-transfer-config, '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}']
    environment:
      CUDA_VISIBLE_DEVICES: "1"
      VLLM_NIXL_SIDE_CHANNEL_HOST: prefill-2
      HF_TOKEN: ${HF_TOKEN:-}
  decode-1:
    <<: *vllm
    build: !reset null
    tmpfs: !reset []
    command: [--kv-transfer-config, '{"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}']
    environment:
      CUDA_VISIBLE_DEVICES: "2"
      VLLM_NIXL_SIDE_CHANNEL_HOST: decode-1
      HF_TOKEN: ${HF_TOKEN:-}
  decode-2:
    <<: *vllm
    build: !reset null
    tmpfs: !reset []
    command: [--kv-transfer-config, '{"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}']
    environment:
      CUDA_VISIBLE_DEVICES: "3"
      VLLM_NIXL_SIDE_CHANNEL_HOST: decode-2
      HF_TOKEN: ${HF_TOKEN:-}

volumes:
  models:
