# Decode pods that a gateway's scheduler calls directly, with pdproxy on port 8000 in front of each engine.
apiVersion: apps/v1
kind: Deployment
metadata: {name: decode-with-sidecar}
spec:
  replicas: 2
  selector:
    matchLabels: {app: decode-with-sidecar}
  template:
    metadata:
      labels: {app: decode-with-sidecar, llm-d.ai/role: decode}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 330
      containers:
        - name: pdproxy
          image: pdproxy:latest  # Build it from the Dockerfile, and push it to your registry.
          command: [pdproxy, serve]
          args:
            - --host=0.0.0.0
            - --decode=http://127.0.0.1:8200
            - --allowed-prefills=10.244.0.0/16:8000  # Your pod network.
            - --drain-timeout-s=300
          readinessProbe:
            httpGet: {path: /ready, port: 8000}
            periodSeconds: 1
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve, Qwen/Qwen3-8B]
          args:
            - --host=127.0.0.1
            - --port=8200
            - --enable-prompt-tokens-details
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
            - --reasoning-parser=qwen3
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          lifecycle:
            preStop:
              exec: {command: [sleep, "300"]}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
