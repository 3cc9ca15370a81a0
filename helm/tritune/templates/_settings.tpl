{{- define "tritune.settings" -}}
{{- $prometheus := .Values.prometheus }}
{{- if and (not $prometheus.url) (or $prometheus.tokenSecret.name $prometheus.caSecret.name) }}
{{- fail "prometheus.tokenSecret and prometheus.caSecret are for your own Prometheus: set prometheus.url too" }}
{{- end }}
{{- $bundled := printf "http://%s-prometheus.%s.svc:9090" (include "tritune.name" .) .Release.Namespace }}
{{- dict
  "namespaces" .Values.watchNamespaces
  "leaseName" (include "tritune.name" .)
  "operatorImage" (include "tritune.image" .)
  "operatorImagePullPolicy" .Values.image.pullPolicy
  "defaults" (set (deepCopy .Values.defaults) "loadImage" (.Values.defaults.loadImage | default (include "tritune.image" .)))
  "gpuCap" (.Values.gpuCap | default dict)
  "prometheus" (dict
    "url" ($prometheus.url | default $bundled)
    "tokenFile" (empty $prometheus.tokenSecret.name | ternary nil "/etc/tritune/prometheus/token")
    "caFile" (empty $prometheus.caSecret.name | ternary nil "/etc/tritune/prometheus/ca.crt"))
  | toPrettyJson }}
{{- end }}
