# Keeps every Triton Deployment tuned in the namespaces that have the label tuning=on.
apiVersion: tritune.dev/v1alpha1
kind: ProfilePolicy
metadata:
  name: triton
spec:
  namespaceSelector:
    matchLabels: {tuning: "on"}
  schedule: "0 3 * * 6"
  timeZone: Europe/Berlin
  template:
    spec:
      constraints:
        - {metric: latencyP99, max: 100ms}
      search:
        budget: {gpuSeconds: 3600}
