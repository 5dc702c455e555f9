#!/usr/bin/env bash
# Usage: [SUITE=NAME] unpack.sh FOLDER PACKAGE...
# Unpacks Debian packages into FOLDER, with the libraries that they need and this machine lacks.
# Needs no root, and changes nothing outside FOLDER, whose earlier contents are replaced.
# With SUITE, they come from that release of Debian on the machine's own mirror, and without any library.
set -euo pipefail
export LC_ALL=C

folder=$1
shift
packages=("$@")

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/debs" "$work/cache" "$work/lists/partial"
# The update hooks look after the machine's own lists, which stay as they are.
cat >"$work/apt.conf" <<CONF
Dir::Cache "$work/cache";
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
CONF

apt_get() {
    apt-get -q -c "$work/apt.conf" "$@"
}

download() {
    local plan libraries
    plan=$(apt_get --simulate --no-install-recommends install "${packages[@]}") || return
    # "Inst NAME (NEW ...)" is a package that is absent; an upgrade reads "Inst NAME [OLD] (NEW ...)".
    # The libjs packages serve only web pages.
    libraries=$(awk '$1 == "Inst" && $2 ~ /^lib/ && $2 !~ /^libjs-/ && $3 ~ /^\(/ { print $2 }' <<<"$plan")
    # shellcheck disable=SC2086  # one word for each library
    (cd "$work/debs" && rm -f ./*.deb && apt_get download "${packages[@]}" $libraries)
}

# apt verifies the other release with the keys that the machine has for its own.
download_from_suite() {
    local mirror keys=/usr/share/keyrings/debian-archive-keyring.gpg
    # shellcheck disable=SC2016  # apt fills in these fields
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m 1 '/debian/$') || return
    echo "deb [signed-by=$keys] $mirror $SUITE main" >"$work/sources.list"
    cat >>"$work/apt.conf" <<CONF
Dir::State::Lists "$work/lists";
Dir::State::Status "/dev/null";
Dir::Etc::SourceList "$work/sources.list";
Dir::Etc::SourceParts "/dev/null";
Acquire::Languages "none";
CONF
    apt_get update && (cd "$work/debs" && apt_get download "${packages[@]}")
}

if [ -n "${SUITE:-}" ]; then
    if ! download_from_suite >"$work/log" 2>&1; then
        tail -n 3 "$work/log" >&2
        echo "Could not download ${packages[*]} from Debian's suite $SUITE." >&2
        exit 1
    fi
elif ! download >"$work/log" 2>&1; then
    echo "apt's package lists are missing or out of date: fetching a private copy"
    echo "Dir::State::Lists \"$work/lists\";" >>"$work/apt.conf"
    if ! { apt_get update && download; } >"$work/log" 2>&1; then
        tail -n 10 "$work/log" >&2
        echo "Could not download ${packages[*]}. Check the network and apt's sources (Ubuntu needs 'universe')," >&2
        echo "or run: sudo apt-get update && sudo apt-get install ${packages[*]}" >&2
        exit 1
    fi
fi

rm -rf "$folder"
mkdir -p "$folder"
for deb in "$work"/debs/*.deb; do
    dpkg -x "$deb" "$folder"
done
