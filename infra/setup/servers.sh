#!/usr/bin/env bash
# Usage: servers.sh [--tests | --oldest-nats]
# Provides nats-server and redis-server where the machine has none: Debian's packages unpacked
# into .servers, or Homebrew's on macOS. The tests also need prometheus, promtool and redis-cli.
# With --oldest-nats it only unpacks NATS 2.9, the oldest that Dunnage supports, into .servers/oldest-nats.
set -euo pipefail
cd "$(dirname "$0")/../.."

# The places where dunnage.cli.local.servers looks, in its order.
PATH="$PATH:/usr/sbin:/opt/homebrew/bin:/usr/local/bin:/home/linuxbrew/.linuxbrew/bin:$PWD/.servers/bin"

works() {
    "$1" --version >/dev/null 2>&1
}

# The wrapper gets its name last, and only once it has run, so an interrupted install is redone.
unpack() {
    local program=$1 wrapper=.servers/bin/$1 root=.servers/$1 binary folder libraries=
    echo "Unpacking $program into .servers"
    infra/setup/unpack.sh "$root" "$@" || return
    rm -f "$wrapper"

    binary=$(cd "$root" && find . -path "*bin/$program")
    for folder in "$root"/usr/lib/*-linux-* "$root"/lib/*-linux-*; do
        if [ -d "$folder" ]; then libraries+="\$root${folder#"$root"}:"; fi
    done
    mkdir -p .servers/bin
    {
        echo '#!/bin/sh'
        echo "root=\${0%/*}/../$program"
        if [ -n "$libraries" ]; then
            echo "export LD_LIBRARY_PATH=\"${libraries%:}\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}\""
        fi
        echo "exec \"\$root${binary#.}\" \"\$@\""
    } >"$wrapper.new"
    chmod +x "$wrapper.new"
    "$wrapper.new" --version || return
    mv "$wrapper.new" "$wrapper"
}

# Usage: provide FORMULA PROGRAM [PACKAGE...], where PROGRAM also names its Debian package.
provide() {
    local formula=$1
    shift
    if [ "$(uname)" = Linux ] && command -v apt-get >/dev/null; then
        unpack "$@"
    elif command -v brew >/dev/null; then
        brew install "$formula"
    else
        echo "$1 is missing. Put it on PATH; on macOS, get Homebrew and run: brew install $formula" >&2
        exit 1
    fi
}

# Usage: companion PROGRAM OTHER, where OTHER came in the same packages as PROGRAM.
companion() {
    if [ -f ".servers/bin/$1" ]; then
        sed "/^exec/s|bin/$1|bin/$2|" ".servers/bin/$1" >".servers/bin/$2"
        chmod +x ".servers/bin/$2"
    fi
    works "$2" || echo "$2 is missing, and some tests need it. Put it on PATH." >&2
}

# From 2.12.1 NATS appends in atomic batches, without which a replicated log is slow.
is_current_nats() {
    local version
    version=$("$1" --version 2>/dev/null) && printf '%s\n' 2.12.1 "${version##*v}" | sort -C -V
}

if [ "${1:-}" = --oldest-nats ]; then
    works .servers/oldest-nats/usr/sbin/nats-server ||
        SUITE=bookworm infra/setup/unpack.sh .servers/oldest-nats nats-server
    exit
fi

# Debian's stable releases have an older one, which serves where the newer cannot be had.
if ! is_current_nats nats-server && ! is_current_nats .servers/bin/nats-server && [ -f /etc/debian_version ]; then
    SUITE=forky unpack nats-server || echo "Going on with an older nats-server." >&2
fi
works nats-server || provide nats-server nats-server
# Debian's redis-server is a link to a program in redis-tools.
works redis-server || works valkey-server || provide redis redis-server redis-tools
if [ "${1:-}" = --tests ]; then
    works prometheus || provide prometheus prometheus
    works promtool || companion prometheus promtool
    works redis-cli || companion redis-server redis-cli
fi
