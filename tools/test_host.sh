#!/usr/bin/env bash
# Usage: test_host.sh BASE FOLDER HOST [PYTEST_ARGUMENT...]
# Runs tests/hosts/HOST in the environment FOLDER, which it makes anew whenever that host's requirements change.
#
# FOLDER lies over the environment BASE: it sees turnout, the frameworks and pytest there, and its own packages
# come first. Requirements are installed without their dependencies, of which hosts declare far more than their
# training code imports. So the file pins everything that the tests need and BASE lacks.
set -euo pipefail

base=$(realpath "$1")
venv=$(realpath -m "$2")
tests=tests/hosts/$3
shift 3
cd "$(dirname "$0")/.."
[[ -f $tests/requirements.txt ]] || { echo "turnout: there is no $tests/requirements.txt" >&2 && exit 1; }

packages_of() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

if ! cmp --silent "$tests/requirements.txt" "$venv/requirements.txt"; then
  [[ ! -e $venv || -f $venv/pyvenv.cfg ]] || { echo "turnout: $venv is not an environment" >&2 && exit 1; }
  "$base/bin/python" -m venv --clear --without-pip "$venv"
  echo "import site; site.addsitedir('$(packages_of "$base")')" > "$(packages_of "$venv")/base.pth"
  "$venv/bin/python" -m pip install --disable-pip-version-check --quiet --no-compile --no-deps \
    --requirement "$tests/requirements.txt"
  cp "$tests/requirements.txt" "$venv"
fi
# A plug-in that BASE announces may be missing from the release that FOLDER puts in its place.
PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 exec "$venv/bin/python" -m pytest "$tests" "$@"
