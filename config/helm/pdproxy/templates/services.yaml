apiVersion: v1
kind: Service
metadata:
  {{- include "pdproxy.metadata" (list . "" dict) | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "pdproxy.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
# A Service of its own, so that a load balancer for the clients never exposes the admin listener.
apiVersion: v1
kind: Service
metadata:
  {{- include "pdproxy.metadata" (list . "-admin" (dict "app.kubernetes.io/component" "admin")) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # A draining pod is still scraped.
  selector: {{- include "pdproxy.selector" . | nindent 4 }}
  ports:
    - {name: admin, port: 29000, targetPort: admin}
