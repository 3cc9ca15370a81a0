# shellcheck shell=bash
# The test cluster on kind, with images built by Docker.

engine_obstacle() { :; }

engine_prepare() { :; }

engine_running() {
  [[ -f $KUBECONFIG && $(docker inspect -f '{{.State.Running}}' "$CLUSTER_NAME-control-plane" 2>&1) == true ]]
}

engine_start() {
  engine_stop
  kind create cluster --name "$CLUSTER_NAME" --config "$ROOT/kind-config.yaml" --kubeconfig "$KUBECONFIG" --wait 3m
}

engine_stop() {
  if has kind; then kind delete cluster --name "$CLUSTER_NAME" --kubeconfig "$KUBECONFIG"; fi
}

# engine_build IMAGE DOCKERFILE CONTEXT
engine_build() { docker build --tag "$(image_of "$1")" --file "$2" "$3"; }

engine_load() { kind load docker-image --name "$CLUSTER_NAME" "$(image_of "$1")"; }
