apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pdproxy.metadata" (list . "" dict) | nindent 2 }}
data:
  pdproxy.yaml: |
    {{- include "pdproxy.config" . | nindent 4 }}
