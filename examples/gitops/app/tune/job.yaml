# Tunes a release before it is served. The claim `models` has a repository for each release: v1/mlp, v2/mlp ...
# The job and the Deployment mount it at the same time, so with several nodes it must be ReadOnlyMany or ReadWriteMany.
# To release, change the subPath or the image, here and in ../serve/deployment.yaml.
apiVersion: tritune.dev/v1alpha1
kind: ProfileJob
metadata:
  name: mlp
spec:
  repository:
    persistentVolumeClaim: {claimName: models, subPath: v1}
  models:
    - name: mlp
  constraints: [{metric: latencyP99, max: 1s}]
  gate: {maxRegressionPercent: 10}  # a release that is slower than this is not served
  server:
    image: registry.example.com/tritonserver:25.08-py3
    resources: {limits: {nvidia.com/gpu: 0}}  # this model runs on the CPU
