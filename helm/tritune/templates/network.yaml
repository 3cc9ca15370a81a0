{{- define "tritune.ownPod" -}}
namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ (first .).Release.Namespace | quote }}}}
podSelector:
  matchLabels: {{- include "tritune.selector" . | nindent 4 }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $name := include "tritune.name" . }}
{{- $namespaces := concat .Values.watchNamespaces .Values.networkPolicy.namespaces | uniq }}
{{- $scrapers := .Values.networkPolicy.scrapers }}
{{- if not $namespaces }}
{{- fail "networkPolicy.enabled needs the namespaces that have ProfileJobs: set networkPolicy.namespaces or watchNamespaces" }}
{{- end }}
{{- if and .Values.prometheus.url (not $scrapers) }}
{{- fail "your own Prometheus could not scrape the servers: name its pods in networkPolicy.scrapers" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tritune.labels" (list . "operator") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tritune.selector" (list . "operator") | nindent 6 }}
  policyTypes: [Ingress]
  {{- with $scrapers }}
  ingress:
    - {from: {{ toJson . }}, ports: [{port: http}]}
  {{- end }}
{{- if not .Values.prometheus.url }}
{{- $scrapers = append $scrapers (include "tritune.ownPod" (list . "prometheus") | fromYaml) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-prometheus
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tritune.labels" (list . "prometheus") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tritune.selector" (list . "prometheus") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - {{- include "tritune.ownPod" (list . "operator") | nindent 10 }}
      ports: [{port: http}]
{{- end }}
{{- range $namespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tritune.globalName" $ }}-servers
  namespace: {{ . | quote }}
  labels: {{- include "tritune.labels" (list $ "operator") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/managed-by: tritune, app.kubernetes.io/component: server}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/managed-by: tritune, app.kubernetes.io/component: load}
        - {{- include "tritune.ownPod" (list $ "operator") | nindent 10 }}
      ports: [{port: http}, {port: grpc}]
    # The load agent of a job with load.sharedMemory.
    - from:
        - {{- include "tritune.ownPod" (list $ "operator") | nindent 10 }}
      ports: [{port: load}]
    - {from: {{ toJson $scrapers }}, ports: [{port: metrics}]}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "tritune.globalName" $ }}-loads
  namespace: {{ . | quote }}
  labels: {{- include "tritune.labels" (list $ "operator") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/managed-by: tritune, app.kubernetes.io/component: load}
  policyTypes: [Ingress]
  ingress:
    - from:
        - {{- include "tritune.ownPod" (list $ "operator") | nindent 10 }}
      ports: [{port: load}]
{{- end }}
{{- end }}
