#!/usr/bin/env bash
# usage: hack/package.sh TAG IMAGE_REPOSITORY FOLDER
# Builds a release's wheel, and its chart with that image as the default. Needs python3 with pip, and helm.
source "$(dirname "$0")/environment.sh"
(($# == 3)) || usage
tag=$1 repository=$2 folder=$3

[[ $repository =~ ^[a-z0-9][-a-z0-9.:]*(/[-a-z0-9._]+)+$ ]] ||
  die "'$repository' is no image repository. Give one in lower case with no tag, such as ghcr.io/acme/tritune."

require_version() { [[ v$2 == "$tag" ]] || die "The tag is $tag, and $1 says $2. Make them agree."; }
chart_field() { helm show chart "$ROOT/helm/tritune" | sed -n "s/^$1: //p"; }
require_version pyproject.toml \
  "$(python3 -c 'import sys, tomllib; print(tomllib.load(sys.stdin.buffer)["project"]["version"])' <"$ROOT/pyproject.toml")"
require_version "the version in Chart.yaml" "$(chart_field version)"
require_version "the appVersion in Chart.yaml" "$(chart_field appVersion)"

chart=$(mktemp -d)
trap 'rm -rf "$chart"' EXIT
cp -R "$ROOT/helm/tritune/." "$chart"
sed "s|^  repository: tritune\$|  repository: $repository|" "$ROOT/helm/tritune/values.yaml" >"$chart/values.yaml"
[[ $(helm template "$chart") == *"image: \"$repository:${tag#v}\""* ]] ||
  die "The chart does not name $repository:${tag#v}. Has image.repository changed in values.yaml?"
helm package "$chart" --destination "$folder"
python3 -m pip wheel --quiet --no-deps --wheel-dir "$folder" "$ROOT"
