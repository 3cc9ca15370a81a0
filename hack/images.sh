# shellcheck shell=bash
# The images of the test cluster. An engine supplies engine_build and engine_load.
IMAGES=(operator triton prometheus)

# Prints the folder that `tritune run` takes Triton and perf_analyzer from, filling it if need be.
triton_wheels() {
  "$ROOT/.venv/bin/python" -c '
import sys
from tritune.runtime.local import toolchain
print(toolchain.unpacked_wheels(lambda text: print(text, file=sys.stderr)))'
}

image_fingerprint() {
  case $1 in
  operator) fingerprint Dockerfile .dockerignore pyproject.toml uv.lock operator ;;
  triton) fingerprint hack/images/triton.Dockerfile operator/tritune/runtime/local/toolchain.py ;;
  prometheus) fingerprint hack/images/prometheus.Dockerfile .tools/bin/prometheus ;;
  esac
}

loaded_fingerprint() { cat "$CLUSTER/images/$1" 2>/dev/null || true; }

build_image() {
  local context
  case $1 in
  operator) engine_build "$1" "$ROOT/Dockerfile" "$ROOT" ;;
  triton)
    context=$(triton_wheels)
    engine_build "$1" "$ROOT/hack/images/triton.Dockerfile" "$context"
    ;;
  prometheus) build_around_program "$1" prometheus ;;
  esac
}

# build_around_program IMAGE PROGRAM: builds an image whose context is one program from PATH.
build_around_program() {
  local context=$CLUSTER/context-$1
  mkdir -p "$context"
  install -m 755 "$(command -v "$2")" "$context/$2"
  engine_build "$1" "$ROOT/hack/images/$1.Dockerfile" "$context"
  rm -r "$context"
}

# load_image IMAGE FINGERPRINT
load_image() {
  engine_load "$1"
  mkdir -p "$CLUSTER/images"
  echo "$2" >"$CLUSTER/images/$1"
}
