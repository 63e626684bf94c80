{{- if .Values.redis.bundled }}
{{- $metadata := include "pdproxy.metadata" (list . "-redis" (include "pdproxy.redisSelector" . | fromYaml)) }}
{{- /* `helm upgrade --reuse-values` brings no defaults for values that are new. */}}
{{- $disk := .Values.redis.persistence | default (dict "enabled" true "size" "8Gi") }}
{{- if $disk.enabled }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- $metadata | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  {{- with $disk.storageClass }}
  storageClassName: {{ . }}
  {{- end }}
  resources:
    requests: {storage: {{ $disk.size }}}
---
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- $metadata | nindent 2 }}
spec:
  strategy: {type: Recreate}  # Two at once would split the replicas between them.
  selector:
    matchLabels: {{- include "pdproxy.redisSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pdproxy.redisSelector" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: {{ .Values.redis.image }}
          args: [--save, "", --appendonly, {{ ternary "yes" "no" $disk.enabled | quote }}]
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          resources: {{- toYaml .Values.redis.resources | nindent 12 }}
          securityContext: {{- include "pdproxy.containerSecurity" . | nindent 12 }}
      {{- if $disk.enabled }}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: {{ include "pdproxy.name" . }}-redis}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $name, $value := pick .Values "nodeSelector" "tolerations" "priorityClassName" }}
      {{- if $value }}
      {{ $name }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- $metadata | nindent 2 }}
spec:
  selector: {{- include "pdproxy.redisSelector" . | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- if .Values.redis.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- $metadata | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "pdproxy.redisSelector" . | nindent 6 }}
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "pdproxy.selector" . | nindent 14 }}
{{- end }}
{{- end }}
