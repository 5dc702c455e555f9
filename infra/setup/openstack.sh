#!/usr/bin/env bash
# Installs Keystone, Placement and Nova into .servers/openstack, at the versions in openstack.txt, with
# our plug-in, and RabbitMQ into .servers/rabbitmq. It uses the Python and pip of .venv.
set -euo pipefail
cd "$(dirname "$0")/../.."

folder=.servers/openstack
# Written last, so an interrupted install is redone. It names the folder, which does not survive a move.
installed=$folder/.installed
wanted="$(pwd -P) $(cat infra/setup/openstack.txt infra/nova/pyproject.toml | cksum)"

install() {
    .venv/bin/python -m pip --python "$folder/bin/python" install --quiet --disable-pip-version-check \
        --no-deps --no-compile "$@"
}

infra/setup/conda.sh rabbitmq rabbitmq-server=4.2.5

if ! grep -qsxF "$wanted" "$installed"; then
    echo "Installing Keystone, Placement and Nova into $folder"
    rm -rf "$folder"
    .venv/bin/python -m venv --without-pip "$folder"
    install --requirement infra/setup/openstack.txt --editable infra/nova
    echo "$wanted" >"$installed"
fi
