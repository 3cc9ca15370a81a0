#!/usr/bin/env bash
# usage: hack/programs.sh SET...
# Links the programs of each set (client, lint, prometheus, lua, kind, embedded) into .tools/bin.
# They come from conda-forge where micromamba is installed, and otherwise from PATH.
# The set `browser` comes from Debian, and is installed only as root.
source "$(dirname "$0")/environment.sh"
PATH=${PATH//"$ROOT/.tools/bin:"/}

describe() {
  case $1 in
  client) programs=(kubectl helm) packages=(kubernetes-client=1.34 kubernetes-helm=4) ;;
  lint) programs=(actionlint shellcheck) packages=(actionlint shellcheck) ;; # the one runs the other on each step
  prometheus) programs=(prometheus) packages=(prometheus) ;;
  lua) programs=(lua) packages=(lua=5.1) ;; # the version that Argo CD runs
  kind) programs=(kind) packages=(kubernetes-kind) ;;
  embedded)
    programs=(kubeadm kubelet kube-{apiserver,controller-manager,scheduler,proxy} etcd coredns)
    packages=(kubernetes-server=1.34 kubernetes-node=1.34 etcd coredns)
    ;;
  *) usage ;;
  esac
}

install_into() {
  [[ ! -f $1/complete ]] || return 0
  say "Installing ${packages[*]} from conda-forge"
  rm -rf "$1"
  micromamba create --quiet --yes --prefix "$1" --override-channels --channel conda-forge "${packages[@]}"
  touch "$1/complete"
}

install_browser() {
  if has chromium && has pdftotext; then return 0; fi
  if ((EUID != 0)) || ! grep -qsx ID=debian /etc/os-release; then
    say "The browser tests will be skipped: they need chromium and pdftotext on PATH"
    return 0
  fi
  say "Installing chromium and poppler-utils from Debian"
  # An unrelated source that is out of reach fails the update, and need not stop the install.
  apt-get update --quiet || true
  DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends chromium poppler-utils
}

(($#)) || usage
mkdir -p "$ROOT/.tools/bin"
for set; do
  if [[ $set == browser ]]; then
    locked programs install_browser
    continue
  fi
  describe "$set"
  prefix=$CACHE/programs/$set-$(cksum <<<"${packages[*]}" | cut -d' ' -f1)
  # The user's own kind is the one that is known to work with their Docker.
  if has micromamba && ! { [[ $set == kind ]] && has kind; }; then locked programs install_into "$prefix"; fi
  for program in "${programs[@]}"; do
    path=$(PATH=$prefix/bin:$PATH command -v "$program") ||
      die "$program is missing. Put it on PATH, or install micromamba (mamba.readthedocs.io), which then fetches it."
    [[ $ROOT/.tools/bin/$program -ef $path ]] || ln -sfn "$path" "$ROOT/.tools/bin/$program"
  done
done
