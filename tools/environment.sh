#!/usr/bin/env bash
# Usage: environment.sh FOLDER GROUP
# Makes a virtual environment in FOLDER, if there is none, and installs a group of requirements into it:
# "pip" (nothing else), "demo" (the build's and the demo's), "nvcc" (NVIDIA's wheels, unless there is a
# toolkit), or a dependency group of pyproject.toml.
#
# Debian ships pip, Python's headers and GoogleTest apart from Python and the compiler. Those that are missing
# are unpacked under FOLDER/debian, which needs no root and leaves the system as it is.
set -euo pipefail

python=${PYTHON:-python3}
venv=$(realpath -m "$1")
group=$2
debian=$venv/debian

fail() {
  echo "turnout: $*" >&2
  exit 1
}

unpack_debian_package() {
  command -v apt-get > /dev/null || return 1
  echo "Unpacking Debian's $1 into $debian"
  local apt=(apt-get -qq -o "Dir::State::Lists=$debian/lists" -o "Dir::Cache=$debian/cache" -o "APT::Sandbox::User=$(id -un)")
  mkdir -p "$debian/lists/partial" "$debian/cache"
  "${apt[@]}" update && (cd "$debian/cache" && "${apt[@]}" download "$1" && dpkg-deb -x "$1"_*.deb "$debian")
}

create() {
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "$python is not Python 3.11 or later. Name one, as in: make PYTHON=python3.12"
  if "$python" -c 'import ensurepip' 2> /dev/null; then
    "$python" -m venv "$venv"
  else
    "$python" -m venv --without-pip "$venv"
    unpack_debian_package python3-pip-whl || fail "$python has no ensurepip. Install its venv package."
    local wheel=("$debian"/usr/share/python-wheels/pip-*.whl)
    "$venv/bin/python" "${wheel[0]}/pip" install --quiet --no-index "${wheel[0]}"
  fi
}

provide_python_headers() {
  local include
  include=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
  [[ -f $include/Python.h || -f $debian$include/Python.h ]] && return
  unpack_debian_package "lib$(basename "$include")-dev" || fail "there is no $include/Python.h. Install Python's headers."
}

demo_requirements() {
  "$python" -c '
import tomllib
settings = tomllib.load(open("pyproject.toml", "rb"))
project = settings["project"]
print(*settings["build-system"]["requires"], *project["dependencies"], *project["optional-dependencies"]["demo"], sep="\n")'
}

nvcc_requirements() {
  "$python" -c '
import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["tool"]["scikit-build"]["build"]["requires"], sep="\n")'
}

pip_install() { "$venv/bin/python" -m pip install --disable-pip-version-check "$@"; }

[[ -x $venv/bin/pip ]] || create
pip_install --quiet 'pip>=25.1' # For --group.
case $group in
  pip) ;;
  demo)
    provide_python_headers
    pip_install --no-compile 'cmake>=3.26' ninja --requirement <(demo_requirements)
    ;;
  nvcc)
    # In a folder of their own, since PyTorch pins other releases of some.
    command -v nvcc > /dev/null ||
      pip_install --no-compile --upgrade --target "$venv/nvcc" --requirement <(nvcc_requirements)
    ;;
  test)
    # Failing this, CMake fetches GoogleTest's source.
    [[ -d /usr/include/gtest ]] || unpack_debian_package libgtest-dev || true
    ;;&
  test | lint | wheel) pip_install --no-compile --group "$group" ;;
  *) fail "there is no group $group" ;;
esac
