{{- if not .Values.prometheus.url }}
{{- $name := printf "%s-prometheus" (include "tritune.name" .) }}
{{- $config := include "tritune.prometheusConfig" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tritune.labels" (list . "prometheus") | nindent 4 }}
data:
  prometheus.yml: | {{- $config | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tritune.labels" (list . "prometheus") | nindent 4 }}
spec:
  selector: {{- include "tritune.selector" (list . "prometheus") | nindent 4 }}
  ports:
    - {name: http, port: 9090, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tritune.labels" (list . "prometheus") | nindent 4 }}
spec:
  replicas: 1
  # Two behind one Service would answer from different samples.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "tritune.selector" (list . "prometheus") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tritune.labels" (list . "prometheus") | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "tritune.podSettings" . | nindent 6 }}
      containers:
        - name: prometheus
          image: {{ .Values.prometheus.bundled.image | quote }}
          args:
            - --config.file=/etc/prometheus/prometheus.yml
            - --storage.tsdb.path=/prometheus
            - --storage.tsdb.retention.time={{ .Values.prometheus.bundled.retention }}
          ports:
            - {name: http, containerPort: 9090}
          startupProbe:
            httpGet: {path: /-/ready, port: http}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /-/healthy, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /-/ready, port: http}
            timeoutSeconds: 5
          resources: {{ toJson .Values.prometheus.bundled.resources }}
          securityContext: {{- include "tritune.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/prometheus, readOnly: true}
            - {name: data, mountPath: /prometheus}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: data, emptyDir: {sizeLimit: 2Gi}}
{{- end }}
