{{- if .Values.route.enabled }}
{{- if not .Values.route.parentRefs }}
  {{- fail "Set route.parentRefs to the Gateway that the route attaches to." }}
{{- end }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "pdproxy.metadata" (list . "" dict) | nindent 2 }}
spec:
  parentRefs: {{- toYaml .Values.route.parentRefs | nindent 4 }}
  {{- with .Values.route.hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - backendRefs:
        - {name: {{ include "pdproxy.name" . }}, port: {{ .Values.service.port }}}
      # No limit: a gateway's usual 15 seconds would cut long answers, and pdproxy has deadlines of its own.
      timeouts: {request: 0s}
{{- end }}
