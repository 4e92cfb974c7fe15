#!/usr/bin/env bash
# Usage: check_wheel.sh WHEEL [CHECK...]
# Installs a wheel as a user would, in new environments outside the checkout, and runs it with no GPU in sight.
#   bare     with no framework; a separate CMake project then runs the layer from C
#   jax      with JAX alone
#   torch    with PyTorch alone
#   demo     with what `turnout demo` needs, which then trains for a few steps
#   source   instead of WHEEL, builds the source distribution for the CPU alone, and checks that as `bare`
#   git      instead of WHEEL, installs the last commit from a git URL with no toolkit in sight, as `demo`
# All by default. PYTHONS lists the interpreters; the last three checks take the first. FRAMEWORKS may name an
# environment of that Python, whose PyTorch and transformers then need not be installed again.
set -euo pipefail

root=$(realpath "$(dirname "$0")/..")
wheel=$(realpath "$1")
shift
(($#)) || set -- bare jax torch demo source git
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
  CMAKE_ARGS=-DTURNOUT_CUDA=OFF install "$venv"/dist/*.tar.gz
  [[ $("$venv/bin/turnout" info) == *"built without a CUDA toolkit"* ]]
  check_bare
}

packages_of() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

check_demo() {
  if [[ -n ${FRAMEWORKS:-} ]]; then
    packages_of "$FRAMEWORKS" > "$(packages_of "$venv")/frameworks.pth"
  else
    install 'turnout[demo]'
  fi
  [[ $("$venv/bin/turnout" info) == *"package: $venv/"* ]]
  "$venv/bin/turnout" demo --steps 2
}

# The kernels are compiled for few cards and hardly optimized, since this is about finding the compiler.
check_git() {
  local folder folders path=
  IFS=: read -ra folders <<< "$PATH"
  for folder in "${folders[@]}"; do [[ -e $folder/nvcc ]] || path+=${path:+:}$folder; done
  (
    unset CUDACXX CUDA_HOME CUDA_PATH
    export PATH=$path CUDAFLAGS=-Xptxas=-O0
    install "-Ccmake.define.CMAKE_IGNORE_PATH=/usr/local/cuda/bin;/usr/local/bin" -Cbuild-dir="$venv/build" \
      -Ccmake.define.TURNOUT_CUDA_ARCHITECTURES=80-virtual "git+file://$root@$(git -C "$root" rev-parse HEAD)"
  )
  grep --quiet '^CMAKE_CUDA_COMPILER:.*/nvidia/cu13/bin/nvcc$' "$venv/build/CMakeCache.txt"
  [[ $("$venv/bin/turnout" info) == *"cuda runtime: 13.0"* ]]
  check_demo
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
      demo)
        install "$wheel"
        check_demo
        break
        ;;
      source | git)
        "check_$check"
        break
        ;;
      *) echo "turnout: there is no check $check" >&2 && exit 1 ;;
    esac
  done
done
echo "== passed: $*"
