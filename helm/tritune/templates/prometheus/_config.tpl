{{- define "tritune.serverDiscovery" -}}
- role: pod
  selectors:
    - {role: pod, label: "app.kubernetes.io/managed-by=tritune,app.kubernetes.io/component=server"}
  {{- with .Values.watchNamespaces }}
  namespaces: {names: {{ toJson . }}}
  {{- end }}
{{- end }}

{{- define "tritune.prometheusConfig" -}}
scrape_configs:
  # Prometheus takes up to 10 s to notice a pod, so it is a target from its first address on, ready or not.
  - job_name: triton
    scrape_interval: 1s
    scrape_timeout: 1s
    kubernetes_sd_configs: {{- include "tritune.serverDiscovery" . | nindent 6 }}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: metrics, action: keep}
      # A pod that has ended keeps its address, which the next pod may be given.
      - {source_labels: [__meta_kubernetes_pod_phase], regex: Succeeded|Failed, action: drop}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
  {{- with .Values.prometheus.bundled.kubelet }}
  {{- if .enabled }}
  # Found through the pods, so only nodes that run a server are asked, each once.
  - job_name: kubelet
    scrape_interval: 2s
    scrape_timeout: 2s
    scheme: https
    metrics_path: /metrics/resource
    authorization: {credentials_file: /var/run/secrets/kubernetes.io/serviceaccount/token}
    tls_config:
      ca_file: /var/run/secrets/kubernetes.io/serviceaccount/ca.crt
      insecure_skip_verify: {{ .insecureSkipVerify }}
    kubernetes_sd_configs: {{- include "tritune.serverDiscovery" $ | nindent 6 }}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_host_ip], regex: .+, action: keep}
      - {source_labels: [__meta_kubernetes_pod_host_ip], regex: "([^:]+)", replacement: "$1:{{ .port }}", target_label: __address__}
      - {source_labels: [__meta_kubernetes_pod_host_ip], regex: "(.*:.*)", replacement: "[$1]:{{ .port }}", target_label: __address__}
    metric_relabel_configs:
      - {source_labels: [__name__, container], regex: container_memory_working_set_bytes;triton, action: keep}
  {{- end }}
  {{- end }}
{{- end }}
