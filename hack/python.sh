#!/usr/bin/env bash
# Brings .venv in line with uv.lock, installing uv first if there is none.
source "$(dirname "$0")/environment.sh"

install_uv() {
  [[ ! -x $CACHE/uv/bin/uv ]] || return 0
  say "Installing uv into $CACHE/uv"
  python3 -m venv --clear "$CACHE/uv" || die "install uv, or python3 with its venv module (Debian: python3-venv)"
  "$CACHE/uv/bin/python" -m pip install --quiet uv
}

if [[ -x $ROOT/.venv/bin/uv ]]; then
  uv=$ROOT/.venv/bin/uv
elif has uv; then
  uv=uv
else
  locked uv install_uv
  uv=$CACHE/uv/bin/uv
fi
UV_PROJECT_ENVIRONMENT=$ROOT/.venv "$uv" sync --project "$ROOT" --frozen --inexact --quiet
