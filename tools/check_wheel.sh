#!/usr/bin/env bash
# Usage: check_wheel.sh WHEEL [CHECK...]
# Installs a wheel as a user would, in new environments outside the checkout, and runs it with no GPU in sight.
#   bare     with no framework; a separate CMake project then runs the layer from C
#   jax      with JAX alone
#   torch    with PyTorch alone
#   source   instead of WHEEL, builds the source distribution with no CUDA toolkit, and checks that as `bare`
# All four by default. PYTHONS lists the interpreters; `source` takes the first.
set -euo pipefail

root=$(realpath "$(dirname "$0")/..")
wheel=$(realpath "$1")
shift
(($#)) || set -- bare jax torch source
read -ra pythons <<< "${PYTHONS:-${PYTHON:-python3}}"

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
venv=$scratch/venv
unset PYTHONPATH
export CUDA_VISIBLE_DEVICES=
cd "$scratch"

new_environment() {
  rm -rf "$venv"
  (cd "$root" && PYTHON=$1 tools/environment.sh "$venv" pip)
}

install() { "$venv/bin/python" -m pip install --disable-pip-version-check --quiet --no-compile "$@"; }

check_bare() {
  "$venv/bin/turnout" info
  "$venv/bin/python" "$root/tests/wheel/with_nothing.py"
  local package
  package=$("$venv/bin/python" -c 'import turnout; print(turnout.__path__[0])')
  cmake -S "$root/examples/c" -B "$venv/example" -DCMAKE_PREFIX_PATH="$package" > /dev/null
  cmake --build "$venv/example" > /dev/null
  "$venv/example/layer" > /dev/null
}

check_source() {
  install build
  "$venv/bin/python" -m build --sdist --outdir "$venv/dist" "$root" > /dev/null
  # This is what CMake's search for a toolkit leaves when it finds none.
  install -Ccmake.define.CMAKE_CUDA_COMPILER=NOTFOUND "$venv"/dist/*.tar.gz
  [[ $("$venv/bin/turnout" info) == *"built without a CUDA toolkit"* ]]
  check_bare
}

for check in "$@"; do
  for python in "${pythons[@]}"; do
    echo "== $check, on $("$python" --version)"
    new_environment "$python"
    case $check in
      bare)
        install "$wheel"
        check_bare
        ;;
      jax | torch)
        install "${wheel}[$check]"
        "$venv/bin/python" "$root/tests/wheel/with_$check.py"
        "$venv/bin/turnout" check --device cpu
        ;;
      source)
        check_source
        break
        ;;
      *) echo "turnout: there is no check $check" >&2 && exit 1 ;;
    esac
  done
done
echo "== passed: $*"
