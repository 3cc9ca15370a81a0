# Is the quantized all-MiniLM-L6-v2 worth it? Run prepare.sh, and then:
#
#   tritune run examples/cheapest/comparison.yaml
#   tritune report examples/cheapest/comparison.yaml -o html
apiVersion: tritune.dev/v1alpha1
kind: ProfileComparison
metadata:
  name: cheapest
spec:
  template:
    spec:
      repository: {path: models}
      models:
        - name: fp32
          inputs: [{name: text, file: sentences.txt}]
          space:
            maxBatchSize: {values: [4, 16]}
            instanceCount: {values: [1, 2]}
      constraints: [{metric: latencyP99, max: 150ms}]
      capacity: {targetRate: 2000}
  hardware:
    - name: cpu
      gpuHourPrice: 0.10    # a server with no GPU counts as one
      server: {resources: {limits: {nvidia.com/gpu: 0}}}
  variants:
    - {name: fp32, model: fp32}
    - {name: int8, model: int8}
