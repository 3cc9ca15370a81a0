# shellcheck shell=bash
# Builds images with buildah and no registry, on a stand-in for the official Python base.
STORE=$CACHE/images/store RUN_ROOT=$CACHE/images/run LAYOUTS=$CACHE/images/layouts
BASE_PACKAGES=python3-venv,python-is-python3,libpython3.11,libstdc++6,passwd
BASE=localhost/tritune-base:$(cksum <<<"$BASE_PACKAGES $(<"$ROOT/hack/images/base.Dockerfile")" | cut -d' ' -f1)

buildah() { command buildah --root "$STORE" --runroot "$RUN_ROOT" --storage-driver overlay "$@"; }

image_id() { buildah images --quiet --no-trunc "$1" 2>/dev/null | sed 's/^sha256://' || true; }

build_base() {
  local context=$CACHE/images/base
  [[ -z $(image_id "$BASE") ]] || return 0
  mkdir -p "$context"
  mmdebstrap --variant=essential --include="$BASE_PACKAGES" --aptopt='Acquire::Languages "none"' \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    bookworm "$context/rootfs.tar" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}
  buildah build --isolation chroot --tag "$BASE" --file "$ROOT/hack/images/base.Dockerfile" "$context"
  rm -r "$context"
}

# engine_build IMAGE DOCKERFILE CONTEXT
engine_build() {
  local image previous bundle=/etc/ssl/certs/ca-certificates.crt
  image=$(image_of "$1")
  previous=$(image_id "$image")
  # RUN steps trust what this machine trusts. The bundle is not kept in the image.
  buildah build --isolation chroot --pull-never --layers --volume "$bundle:$bundle:ro" \
    --build-arg "BASE=$BASE" --tag "$image" --file "$2" "$3"
  # Every image left in the store slows the next cache look-up.
  if [[ -n $previous && $previous != "$(image_id "$image")" ]]; then buildah rmi "$previous" || true; fi
  export_layout "$image" "$LAYOUTS/$1"
}

# Uncompressed layers keep their digests, so those already in the layout are not written again.
export_layout() {
  local image=$1 layout=$2 used blob
  mkdir -p "$layout"
  rm -f "$layout/index.json"
  skopeo copy --dest-oci-accept-uncompressed-layers \
    "containers-storage:[overlay@$STORE+$RUN_ROOT]$image" "oci:$layout:$image"
  used=$(cat "$layout/index.json" && skopeo inspect --raw "oci:$layout:$image")
  for blob in "$layout"/blobs/sha256/*; do
    [[ $used == *"${blob##*/}"* ]] || rm "$blob"
  done
}
