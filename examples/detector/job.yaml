# A detector from the TensorFlow Object Detection API, for a cluster with GPUs.
# The claim `models` holds detector/config.pbtxt and detector/1/model.savedmodel/.
apiVersion: tritune.dev/v1alpha1
kind: ProfileJob
metadata:
  name: detector
spec:
  repository:
    persistentVolumeClaim: {claimName: models}
  models:
    - name: detector
      inputs:
        # Such an export takes exactly one image, so max_batch_size is 0 and the shape includes the leading 1.
        - name: "input_tensor"
          shape: [1, 640, 640, 3]
          range: {min: 0, max: 255}
      space:
        instanceCount: {min: 1, max: 4}
        concurrency: {min: 1, max: 16}
  objectives: [{metric: throughput}]
  constraints: [{metric: latencyP99, max: 200ms}]
  server:
    # Images after 25.02 have no TensorFlow backend.
    image: nvcr.io/nvidia/tritonserver:25.02-py3
    resources: {limits: {nvidia.com/gpu: 1}}
    tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
  load:
    image: nvcr.io/nvidia/tritonserver:25.02-py3-sdk
