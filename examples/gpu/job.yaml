# all-MiniLM-L6-v2 on ONNX Runtime and one GPU, with the chart's default image. It needs no claim:
#
#   tritune doctor examples/gpu/job.yaml
#   kubectl apply -f examples/gpu/job.yaml
#   tritune watch minilm-gpu
#
# Each server's pod fetches the model (90 MB), so it must be able to reach huggingface.co.
apiVersion: tritune.dev/v1alpha1
kind: ProfileJob
metadata:
  name: minilm-gpu
spec:
  repository:
    path: /tmp/models  # in the server's pod, where server.command puts the model
  models:
    - name: minilm
      # Triton reads the inputs and outputs from the ONNX file.
      baseConfig: |
        backend: "onnxruntime"
        max_batch_size: 4
        instance_group [{ count: 1, kind: KIND_GPU }]
      inputs:
        # 32 tokens from the word pieces of BERT's vocabulary.
        - {name: "input_ids", shape: [32], range: {min: 1000, max: 30521}}
        - {name: "attention_mask", shape: [32], constant: 1}
        - {name: "token_type_ids", shape: [32], constant: 0}
      space:
        maxBatchSize: {min: 4, max: 128}
        instanceCount: {min: 1, max: 3}
  objectives: [{metric: throughput}]
  constraints: [{metric: latencyP99, max: 50ms}]
  search:
    budget: {seconds: 900}
  server:
    resources:
      requests: {cpu: "2", memory: 4Gi}
      limits: {nvidia.com/gpu: 1}
    env:
      - name: MODEL_URL
        value: https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/751bff37182d3f1213fa05d7196b954e230abad9/onnx/model.onnx
    command:
      - /opt/nvidia/nvidia_entrypoint.sh  # the image's own, which sets CUDA up
      - sh
      - -ec
      - |
        mkdir -p /tmp/models/minilm/1
        python3 -c 'import sys, urllib.request; urllib.request.urlretrieve(*sys.argv[1:])' \
          "$MODEL_URL" /tmp/models/minilm/1/model.onnx
        exec tritonserver "$@"
      - sh  # tritune adds Triton's flags after this
