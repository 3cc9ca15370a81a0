# shellcheck shell=bash
# The chart as it is installed on the test cluster.
RELEASE=tritune NAMESPACE=tritune-system

# install_release SOURCE [HELM_FLAG...]: the chart and its test values are those of the source tree.
install_release() {
  local source=$1 flags=("${@:2}")
  kubectl apply -f - >/dev/null <<END
apiVersion: v1
kind: Namespace
metadata: {name: $NAMESPACE, labels: {pod-security.kubernetes.io/enforce: restricted}}
END
  # Helm 4 would otherwise refuse to undo a `kubectl scale` or `kubectl edit`.
  [[ $(helm version --short) == v3* ]] || flags+=(--force-conflicts)
  # The tag never changes, so the annotation is what restarts the operator on a new image.
  helm upgrade --install "$RELEASE" "$source/helm/tritune" --namespace "$NAMESPACE" --history-max 3 "${flags[@]}" \
    --values "$source/hack/values.yaml" --set-string "podAnnotations.image=$(loaded_fingerprint operator)" >/dev/null
  await_deployment "$RELEASE-prometheus" prometheus
  await_deployment "$RELEASE" operator
}

# await_deployment NAME COMPONENT: gives up early on a pod that keeps crashing.
await_deployment() {
  local end=$((SECONDS + 180)) pods=(--namespace "$NAMESPACE" --selector "app.kubernetes.io/component=$2")
  until kubectl rollout status --namespace "$NAMESPACE" "deployment/$1" --timeout=5s >/dev/null 2>&1; do
    if ((SECONDS > end)) || [[ $(kubectl get pods "${pods[@]}") =~ CrashLoopBackOff|ImagePullBackOff|\ Error\  ]]; then
      kubectl get pods "${pods[@]}" >&2
      kubectl logs "${pods[@]}" --tail 40 >&2 || true
      die "the $2 pod did not become ready"
    fi
  done
}
