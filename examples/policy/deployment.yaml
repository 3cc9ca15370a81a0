# A Deployment with a latency limit and inputs of its own. It needs no annotation to be tuned.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: search
  annotations:
    tritune.dev/constraints: "[{metric: latencyP99, max: 30ms}]"
    tritune.dev/inputs: |
      bert:
        - {name: input_ids, shape: [128], range: {min: 0, max: 30000}}
        - {name: attention_mask, shape: [128], constant: 1}
spec:
  selector:
    matchLabels: {app: search}
  template:
    metadata:
      labels: {app: search}
    spec:
      containers:
        - name: triton
          image: nvcr.io/nvidia/tritonserver:24.10-py3
          args: [tritonserver, --model-repository=/models, --model-control-mode=explicit, --load-model=bert]
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models} # ReadOnlyMany or ReadWriteMany
