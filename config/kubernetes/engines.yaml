# vLLM engines with the labels that the Helm chart looks for. Add your cluster's RDMA devices to the resources.
# Agents need the tool-call and reasoning parsers. They depend on the model, and these are Qwen3's.
apiVersion: apps/v1
kind: Deployment
metadata: {name: prefill}
spec:
  replicas: 2
  selector:
    matchLabels: {app: engine, role: prefill}
  template:
    metadata:
      labels: {app: engine, role: prefill, pdproxy/group: stable}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve, Qwen/Qwen3-8B]
          args:
            - --port=8000
            - --enable-prompt-tokens-details
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
            - --reasoning-parser=qwen3
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          readinessProbe:
            httpGet: {path: /health, port: 8000}
            periodSeconds: 1
            timeoutSeconds: 5
          lifecycle:
            preStop:  # pdproxy sends a terminating pod nothing new. This lets its open requests end.
              exec: {command: [sleep, "60"]}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: decode}
spec:
  replicas: 2
  selector:
    matchLabels: {app: engine, role: decode}
  template:
    metadata:
      labels: {app: engine, role: decode, pdproxy/group: stable}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 330
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve, Qwen/Qwen3-8B]
          args:
            - --port=8000
            - --enable-prompt-tokens-details
            - --enable-auto-tool-choice
            - --tool-call-parser=hermes
            - --reasoning-parser=qwen3
            - '--kv-transfer-config={"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          readinessProbe:
            httpGet: {path: /health, port: 8000}
            periodSeconds: 1
            timeoutSeconds: 5
          lifecycle:
            preStop:  # pdproxy sends a terminating pod nothing new. This lets its open requests end.
              exec: {command: [sleep, "300"]}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
