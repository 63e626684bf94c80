{{- $config := include "pdproxy.config" . | fromYaml }}
{{- $usage := .Values.usage }}
{{- $ownVolumes := and $usage.enabled (not $usage.existingClaim) }}
{{- $scheme := ternary "HTTPS" "HTTP" (hasKey $config "tls_cert_file") }}
{{- $needsKeys := and (or .Values.route.enabled (ne .Values.service.type "ClusterIP")) (not .Values.allowAnonymous) }}
{{- if and $needsKeys (not (or .Values.existingSecret .Values.extraEnv $config.api_keys $config.tenants)) }}
  {{- fail "This would publish the models without keys. Put PDPROXY_API_KEYS in a Secret and set existingSecret, or set allowAnonymous=true." }}
{{- end }}
apiVersion: apps/v1
kind: {{ ternary "StatefulSet" "Deployment" $ownVolumes }}
metadata:
  {{- include "pdproxy.metadata" (list . "" dict) | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  {{- if $ownVolumes }}
  serviceName: {{ include "pdproxy.name" . }}-admin
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata: {name: usage}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $usage.storageClass }}
        storageClassName: {{ . }}
        {{- end }}
        resources:
          requests: {storage: {{ $usage.size }}}
  {{- else }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  {{- end }}
  selector:
    matchLabels: {{- include "pdproxy.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "pdproxy.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "pdproxy.account" . }}
      enableServiceLinks: false
      # Long enough for the delay, the drain, and the last usage records to reach the disk.
      terminationGracePeriodSeconds: {{ add .Values.shutdownDelaySeconds (dig "drain_timeout_s" 600 $config | float64 | ceil | int) 15 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: pdproxy
          image: "{{ required "Set image.repository to the image that you built from the Dockerfile." .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [pdproxy, serve, --config, /etc/pdproxy/pdproxy.yaml]
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- if $needsKeys }}
            # The chart cannot see whether the Secret holds any keys.
            - {name: PDPROXY_REQUIRE_KEYS, value: "true"}
            {{- end }}
            {{- if .Values.redis.urlSecret.name }}
            - name: PDPROXY_REDIS_URL
              valueFrom:
                secretKeyRef: {{- toYaml .Values.redis.urlSecret | nindent 18 }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.existingSecret }}
          envFrom:
            - secretRef: {name: {{ . }}}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: admin, containerPort: 29000}
          # Not /ready, which fails while the engines are down. Kubernetes would then take every proxy
          # out of the Service, and clients would get refused connections, not a 503 with Retry-After.
          readinessProbe:
            httpGet: {path: /ready/proxy, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ .Values.shutdownDelaySeconds | quote }}]}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext: {{- include "pdproxy.containerSecurity" . | nindent 12 }}
          volumeMounts:
            # The whole folder: a file that is mounted with subPath never changes.
            - {name: config, mountPath: /etc/pdproxy, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $usage.enabled }}
            - {name: usage, mountPath: /var/lib/pdproxy}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "pdproxy.name" . }}}
        - name: tmp
          emptyDir: {}
        {{- if and $usage.enabled $usage.existingClaim }}
        - name: usage
          persistentVolumeClaim: {claimName: {{ $usage.existingClaim }}}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "pdproxy.selector" . | nindent 14 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $name, $value := pick .Values "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- if $value }}
      {{ $name }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
{{- if .Values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "pdproxy.metadata" (list . "" dict) | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "pdproxy.selector" . | nindent 6 }}
{{- end }}
