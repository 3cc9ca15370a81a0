# The optimum is known: three instances at batch 32 serve 3 x 32 / (30 + 2 x 32 ms) = 1021/s, less Triton's overhead.
apiVersion: tritune.dev/v1alpha1
kind: ProfileJob
metadata:
  name: sleeper
spec:
  repository: {path: models}
  models:
    - name: sleeper
      space:
        maxBatchSize: {min: 1, max: 32}
        instanceCount: {min: 1, max: 3}
  constraints: [{metric: latencyP99, max: 300ms}]
