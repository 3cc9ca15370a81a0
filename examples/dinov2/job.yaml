# An ONNX vision model with a dynamic shape, for a cluster with GPUs.
# The claim `models` holds dinov2_vitl14/config.pbtxt and dinov2_vitl14/1/model.onnx.
# Each config is measured as by:
#   perf_analyzer -m dinov2_vitl14 --percentile=95 -i grpc --concurrency-range 16:16 --shape input:3,560,560
apiVersion: tritune.dev/v1alpha1
kind: ProfileJob
metadata:
  name: dinov2
spec:
  repository:
    persistentVolumeClaim: {claimName: models}
  models:
    - name: dinov2_vitl14
      inputs:
        - name: "input"
          shape: [3, 560, 560]  # without the batch dimension
      space:
        maxBatchSize: {min: 1, max: 16}
        instanceCount: {values: [1, 2, 3]}  # for each GPU
        concurrency: {values: [16]}
  objectives: [{metric: throughput}]
  load:
    protocol: gRPC
    stabilityPercentile: 95
  server:
    resources: {limits: {nvidia.com/gpu: 1}}
    tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
