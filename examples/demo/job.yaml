# `make demo`, or `tritune run examples/demo/job.yaml`. The model starts with no dynamic batching.
apiVersion: tritune.dev/v1alpha1
kind: ProfileJob
metadata:
  name: demo
spec:
  repository:
    path: models
  models:
    - name: mlp
      space:
        maxBatchSize: {values: [4, 8, 16, 32]}
        instanceCount: {values: [1]}
        concurrency: {values: [2, 8, 16, 32]}
  objectives: [{metric: throughput}]
  constraints: [{metric: latencyP99, max: 250ms}]
  search:
    strategy: Brute
