# `make demo EXAMPLE=minilm`, or run prepare.sh and then `tritune run examples/minilm/job.yaml`.
# The model starts with no dynamic batching.
apiVersion: tritune.dev/v1alpha1
kind: ProfileJob
metadata:
  name: minilm
spec:
  repository:
    path: models
  models:
    - name: minilm
      inputs:
        # 16 tokens from the word pieces of BERT's vocabulary.
        - {name: "input_ids", shape: [16], range: {min: 1000, max: 30521}}
        - {name: "attention_mask", shape: [16], constant: 1}
        - {name: "token_type_ids", shape: [16], constant: 0}
      space:
        maxBatchSize: {values: [4, 8, 16]}
        instanceCount: {values: [1, 2]}
        concurrency: {values: [4, 16, 32]}
  objectives: [{metric: throughput}]
  constraints: [{metric: latencyP99, max: 150ms}]
  search:
    strategy: Brute
