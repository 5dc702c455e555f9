#!/usr/bin/env bash
# Usage: environment.sh PYTHON PROJECT, where PROJECT is "." or ".[dev]"
# Installs the project into .venv, editable, at the versions in constraints.txt.
set -euo pipefail
cd "$(dirname "$0")/../.."

python=$1
project=$2

# Each record is written after its step has succeeded, so an interrupted step is redone.
created=.venv/.created     # where the environment was made: it does not survive a move
installed=.venv/.installed # the PROJECT last installed, with a checksum of what defines it

fail() {
    echo "$*" >&2
    exit 1
}

# Debian and Ubuntu leave ensurepip out of python3. Their pip wheel can install itself.
add_debian_pip() {
    local wheels
    command -v apt-get >/dev/null || fail "$python has no ensurepip. Install your system's venv or pip package."
    infra/setup/unpack.sh .venv/debian python3-pip-whl ca-certificates
    wheels=(.venv/debian/usr/share/python-wheels/pip-*.whl)
    # That pip trusts the machine's certificates, and a minimal machine has none.
    if [ ! -e /etc/ssl/certs/ca-certificates.crt ]; then
        cat .venv/debian/usr/share/ca-certificates/mozilla/*.crt >.venv/certificates.pem
        printf '[global]\ncert = %s\n' "$PWD/.venv/certificates.pem" >.venv/pip.conf
    fi
    .venv/bin/python "${wheels[0]}/pip" install --quiet --no-index "${wheels[0]}"
    rm -rf .venv/debian
}

create() {
    local advice="Install it, or name it: make PYTHON=python3.11 ..."
    command -v "$python" >/dev/null || fail "Dunnage needs Python 3.11 or newer, and $python was not found. $advice"
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "Dunnage needs Python 3.11 or newer, and $python is $("$python" -V 2>&1). $advice"

    # If .venv is activated, the Python that was named is about to be removed with it.
    python=$("$python" -c 'import sys; print(sys._base_executable)')
    rm -rf .venv
    echo "Creating .venv with $("$python" -V)"
    if "$python" -c 'import ensurepip' 2>/dev/null; then
        "$python" -m venv .venv
    else
        "$python" -m venv --without-pip .venv
        add_debian_pip
    fi
    pwd -P >"$created"
}

if ! grep -qsxF "$(pwd -P)" "$created" || [ ! -x .venv/bin/python ]; then
    create
fi

checksum=$(cat pyproject.toml constraints.txt | cksum)
if grep -qsxF -e "$checksum $project" -e "$checksum .[dev]" "$installed"; then
    exit 0
fi

echo "Installing $project into .venv"
rm -f "$installed"
# pip takes a package that it was killed in the middle of for a whole one, so that calls for a new .venv.
mv "$created" "$created.pending"
.venv/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
    --constraint constraints.txt --editable "$project"
mv "$created.pending" "$created"
echo "$checksum $project" >"$installed"
