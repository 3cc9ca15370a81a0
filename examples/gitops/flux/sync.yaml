# Applies app/tune, and app/serve of the same commit only once the job has succeeded.
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: serving
  namespace: flux-system
spec:
  url: https://git.example.com/serving.git
  ref: {branch: main}
  interval: 1m
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: mlp-tune
  namespace: flux-system
spec:
  sourceRef: {kind: GitRepository, name: serving}
  path: ./app/tune
  targetNamespace: serving
  interval: 10m
  prune: true
  wait: true
  # A run that takes longer goes on, and Flux waits for it again.
  timeout: 30m
  retryInterval: 1m
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: mlp-serve
  namespace: flux-system
spec:
  dependsOn: [{name: mlp-tune}]
  sourceRef: {kind: GitRepository, name: serving}
  path: ./app/serve
  targetNamespace: serving
  interval: 10m
  prune: true
  wait: true
