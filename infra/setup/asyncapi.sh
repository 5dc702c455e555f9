#!/usr/bin/env bash
# Installs AsyncAPI's own parser into .servers/asyncapi. Needs Node.js with npm, and no root.
set -euo pipefail
cd "$(dirname "$0")/../.."

package=@asyncapi/parser@3.6.6
folder=.servers/asyncapi
if grep -qsxF "$package" "$folder/.installed"; then
    exit 0
fi
if ! command -v npm >/dev/null; then
    echo "Node.js with npm is needed to install $package, and was not found." >&2
    exit 1
fi

echo "Installing $package into .servers"
mkdir -p "$folder"
npm install --prefix "$folder" --silent --ignore-scripts --no-audit --no-fund --no-package-lock "$package"
echo "$package" >"$folder/.installed"
