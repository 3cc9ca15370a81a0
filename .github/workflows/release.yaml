# Pushing the tag vX.Y.Z publishes the image and the chart to a registry, and the wheel with a GitHub release.
#
# It needs no setup for ghcr.io/OWNER. For another registry, set the variables REGISTRY (host/path) and
# REGISTRY_USER, and the secret REGISTRY_PASSWORD.
name: Release
on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]
permissions: {}
concurrency: release-${{ github.ref_name }}
defaults:
  run:
    shell: bash
jobs:
  # It runs code from PyPI, so it has no right to publish.
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
    outputs:
      registry: ${{ steps.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: azure/setup-helm@v4
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - name: Name the registry
        id: names
        env:
          REGISTRY: ${{ vars.REGISTRY || format('ghcr.io/{0}', github.repository_owner) }}
        # An owner's name may have capitals, and an image's may not.
        run: echo "registry=${REGISTRY,,}" >>"$GITHUB_OUTPUT"
      - name: Check the versions, and build the wheel and the chart
        env:
          REGISTRY: ${{ steps.names.outputs.registry }}
        run: hack/package.sh "$GITHUB_REF_NAME" "$REGISTRY/tritune" dist
      - name: Build the image, and see that it starts
        run: |
          docker buildx build --load --tag tritune:release .
          test "v$(docker run --rm tritune:release tritune --version)" = "$GITHUB_REF_NAME"
      # Load pods run it on the GPU nodes, which may be Arm.
      - name: Build it for both architectures
        run: |
          docker buildx build --platform linux/amd64,linux/arm64 --provenance=false \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" \
            --output type=oci,dest=dist/image.tar .
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
          if-no-files-found: error
          retention-days: 7

  push:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      packages: write
    env:
      REGISTRY: ${{ needs.build.outputs.registry }}
      REGISTRY_AUTH_FILE: ${{ github.workspace }}/auth.json
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - uses: azure/setup-helm@v4
      - name: Log in
        env:
          USERNAME: ${{ vars.REGISTRY_USER || github.actor }}
          # GitHub's token goes to no other registry.
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || (startsWith(env.REGISTRY, 'ghcr.io/') && github.token) || '' }}
        run: |
          : "${PASSWORD:?Set the secret REGISTRY_PASSWORD for $REGISTRY}"
          skopeo login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
          helm registry login "${REGISTRY%%/*}" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
      - name: Push the image, and then the chart that names it
        run: |
          version=${GITHUB_REF_NAME#v}
          skopeo copy --all oci-archive:image.tar "docker://$REGISTRY/tritune:$version"
          helm push "tritune-$version.tgz" "oci://$REGISTRY/charts"

  release:
    needs: [build, push]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - name: Publish the wheel and the chart with a release
        env:
          GH_TOKEN: ${{ github.token }}
          REGISTRY: ${{ needs.build.outputs.registry }}
        run: |
          install="helm install tritune oci://$REGISTRY/charts/tritune --version ${GITHUB_REF_NAME#v}"
          gh release create "$GITHUB_REF_NAME" ./*.whl ./*.tgz --repo "$GITHUB_REPOSITORY" --verify-tag \
            --generate-notes --notes "\`$install --namespace tritune-system --create-namespace\`"
