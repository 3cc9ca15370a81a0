#!/usr/bin/env bash
# Fetches the model's ONNX file and ONNX Runtime into its folder, which then works as it is, also on a volume.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
model=$here/models/minilm/1
python=$here/../../.venv/bin/python
[[ -x $python ]] || python=python3

if [[ ! -f $model/model.onnx ]]; then
  echo "Fetching Xenova/all-MiniLM-L6-v2 (90 MB)" >&2
  curl --fail --location --silent --show-error --retry 3 --output "$model/model.onnx.partial" \
    "${HF_ENDPOINT:-https://huggingface.co}/Xenova/all-MiniLM-L6-v2/resolve/main/onnx/model.onnx"
  mv "$model/model.onnx.partial" "$model/model.onnx"
fi

# The test cluster's Triton has Python 3.11. NVIDIA's recent images have 3.12, and `tritune run` either.
for version in 3.11 3.12; do
  packages=$model/packages/$version
  [[ ! -d $packages ]] || continue
  echo "Fetching ONNX Runtime for Python $version" >&2
  rm -rf "$packages.partial"
  "$python" -m pip install --quiet --no-deps --no-compile --only-binary :all: --target "$packages.partial" \
    --python-version "$version" --platform manylinux_2_28_x86_64 onnxruntime==1.22.1
  mv "$packages.partial" "$packages"
done
