{{- if not .Values.prometheus.url }}
{{- $name := printf "%s-prometheus" (include "tritune.name" .) }}
{{- $prometheus := dict "root" . "component" "prometheus" "account" $name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "tritune.labels" (list . "prometheus") | nindent 4 }}
{{- include "tritune.grant" (merge (dict
  "name" (printf "%s-prometheus" (include "tritune.globalName" .))
  "namespaces" .Values.watchNamespaces
  "rules" `- {apiGroups: [""], resources: [pods], verbs: [list, watch]}`) $prometheus) }}
{{- if .Values.prometheus.bundled.kubelet.enabled }}
{{- include "tritune.grant" (merge (dict
  "name" (printf "%s-kubelet" (include "tritune.globalName" .))
  "rules" `- {apiGroups: [""], resources: [nodes/metrics], verbs: [get]}`) $prometheus) }}
{{- end }}
{{- end }}
