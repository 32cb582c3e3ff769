# Sourced by each recipe: reads `DATA RUN_DIR [--stage N] [--stop-stage N] [KEY=VALUE ...]`.
set -euo pipefail

stage=1 stop_stage=99 paths=() overrides=()
while [ $# -gt 0 ]; do
  case "$1" in
    --stage) stage=${2:?--stage needs a number}; shift ;;
    --stop-stage) stop_stage=${2:?--stop-stage needs a number}; shift ;;
    -*) paths=(); break ;;
    *) if [ ${#paths[@]} -lt 2 ]; then paths+=("$1"); else overrides+=("$1"); fi ;;
  esac
  shift
done
if [ ${#paths[@]} -ne 2 ] || [[ ! "$stage$stop_stage" =~ ^[0-9]+$ ]]; then
  echo "usage: bash $0 DATA RUN_DIR [--stage N] [--stop-stage N] [KEY=VALUE ...]" >&2
  echo "DATA is a copy of the corpus, or a new folder to download it to. KEY=VALUE goes to training." >&2
  exit 2
fi
data=${paths[0]%/} run=${paths[1]}
here=$(cd "$(dirname "$0")" && pwd)
if [ -z "${PYTHON:-}" ]; then
  if [ -z "${VIRTUAL_ENV:-}" ] && [ -x "$here/../../.venv/bin/python" ]; then PYTHON=$here/../../.venv/bin/python; else PYTHON=python; fi
fi

# begin N TITLE: whether stage N is to run.
begin() {
  [ "$stage" -le "$1" ] && [ "$1" -le "$stop_stage" ] && echo "== Stage $1: $2"
}

# fetch URL: unpack a tar archive's one folder as DATA, unless DATA already holds something.
fetch() {
  if [ -n "$(ls -A "$data" 2>/dev/null)" ]; then
    echo "Using the copy in $data"
    return
  fi
  mkdir -p "$data.partial"
  if ! curl --fail --location --continue-at - --output "$data.archive" "$1"; then
    echo "Cannot download $1. Unpack a copy as $data and run this again." >&2
    exit 2
  fi
  tar -xf "$data.archive" -C "$data.partial" --strip-components 1
  rmdir "$data" 2>/dev/null || true
  mv "$data.partial" "$data"
  rm "$data.archive"
}
