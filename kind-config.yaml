# The test cluster where a Docker engine runs: one node and no GPU. `make cluster-up` names it and installs the chart.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
nodes:
  - role: control-plane
    kubeadmConfigPatches:
      # As on the embedded cluster. It is stricter than the default, and OpenShift has it on.
      - |
        kind: ClusterConfiguration
        apiServer:
          extraArgs:
            enable-admission-plugins: NodeRestriction,OwnerReferencesPermissionEnforcement
