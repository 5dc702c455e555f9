#!/usr/bin/env bash
# Usage: conda.sh FOLDER PACKAGE=VERSION...
# Installs conda-forge packages into .servers/FOLDER, whose earlier contents are replaced unless they are
# these packages already. The programs are then in .servers/FOLDER/bin. Needs micromamba, and no root.
set -euo pipefail
cd "$(dirname "$0")/../.."

fail() {
    echo "$*" >&2
    exit 1
}

[[ $# -gt 1 && $1 =~ ^[a-z0-9-]+$ ]] || fail "Usage: conda.sh FOLDER PACKAGE=VERSION..., where FOLDER is a plain name"
folder=$(pwd -P)/.servers/$1
shift

# Written last, so an interrupted install is redone. It names the folder, which does not survive a move.
installed=$folder/.installed
if grep -qsxF "$folder $*" "$installed"; then
    exit 0
fi

command -v micromamba >/dev/null ||
    fail "micromamba is needed to install $* from conda-forge, and was not found." \
        "Put it on PATH; on macOS, run: brew install micromamba"

echo "Installing $* into .servers"
rm -rf "$folder"
micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@" ||
    fail "Could not install $* from conda-forge. Check the network, and that they are built for $(uname -sm)."
echo "$folder $*" >"$installed"
