#!/usr/bin/env bash
# Usage: test_host.sh BASE FOLDER HOST [PYTEST_ARGUMENT...]
# Runs tests/hosts/HOST in the environment FOLDER, which it makes anew whenever that host's requirements change.
#
# FOLDER lies over the environment BASE: it sees turnout, the frameworks and pytest there, and its own packages
# come first. Requirements are installed without their dependencies, of which hosts declare far more than their
# training code imports. So the file pins everything that the tests need and BASE lacks.
#
# A host with a file `python-version` needs that Python, and takes nothing but turnout from BASE. One with a file
# `test-paths` runs the tests that are listed there.
set -euo pipefail

base=$(realpath "$1")
venv=$(realpath -m "$2")
tests=tests/hosts/$3
shift 3
cd "$(dirname "$0")/.."
[[ -f $tests/requirements.txt ]] || { echo "turnout: there is no $tests/requirements.txt" >&2 && exit 1; }

packages_of() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

# Prints the path of Python $1: from the PATH, from pyenv, or else from conda-forge.
python_of_version() {
  local fetched=$base/python$1
  if PYENV_VERSION=$1 "python$1" -c 'import ensurepip, sys; print(sys.executable)' 2> /dev/null; then return; fi
  if [[ ! -x $fetched/bin/python ]]; then
    command -v micromamba > /dev/null || { echo "turnout: $tests needs python$1 or micromamba" >&2 && return 1; }
    micromamba create --quiet --yes --prefix "$fetched" --channel conda-forge "python=$1" >&2 || return
  fi
  echo "$fetched/bin/python"
}

if ! cmp --silent "$tests/requirements.txt" "$venv/requirements.txt"; then
  [[ ! -e $venv || -f $venv/pyvenv.cfg ]] || { echo "turnout: $venv is not an environment" >&2 && exit 1; }
  if [[ -f $tests/python-version ]]; then
    python=$(python_of_version "$(< "$tests/python-version")")
    "$python" -m venv --clear "$venv"
    ln --symbolic "$(packages_of "$base")"/turnout{,-*.dist-info} "$(packages_of "$venv")"
  else
    "$base/bin/python" -m venv --clear --without-pip "$venv"
    echo "import site; site.addsitedir('$(packages_of "$base")')" > "$(packages_of "$venv")/base.pth"
  fi
  "$venv/bin/python" -m pip install --disable-pip-version-check --quiet --no-compile --no-deps \
    --requirement "$tests/requirements.txt"
  cp "$tests/requirements.txt" "$venv"
fi
[[ ! -f $tests/test-paths ]] || tests=@$tests/test-paths
# A plug-in that BASE announces may be missing from the release that FOLDER puts in its place.
PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 exec "$venv/bin/python" -m pytest "$tests" "$@"
