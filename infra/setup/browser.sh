#!/usr/bin/env bash
# Provides Chromium for the dashboard's tests where the machine has none: Debian's packages, with two fonts,
# unpacked into .servers.
set -euo pipefail
cd "$(dirname "$0")/../.."

PATH="$PATH:$PWD/.servers/bin"
if chromium --version >/dev/null 2>&1; then exit; fi
if ! grep -qs '^ID=debian' /etc/os-release; then
    echo "chromium is missing. Install Chromium or Chrome, and put it on PATH under that name." >&2
    exit 1
fi

echo "Unpacking chromium into .servers"
wrapper=.servers/bin/chromium
rm -f "$wrapper"
infra/setup/unpack.sh .servers/chromium chromium chromium-common fonts-inter fonts-dejavu-core

cat >.servers/chromium/fonts.conf <<'CONF'
<fontconfig>
  <dir prefix="relative">usr/share/fonts</dir>
  <cachedir prefix="xdg">fontconfig</cachedir>
  <match><edit name="family" mode="append"><string>Inter</string></edit></match>
</fontconfig>
CONF

# Debian's own launcher looks under /usr. The wrapper gets its name last, so an interrupted install is redone.
mkdir -p .servers/bin
cat >"$wrapper.new" <<'WRAPPER'
#!/bin/sh
root=$(cd "${0%/*}/../chromium" && pwd)
for folder in "$root"/usr/lib/*-linux-* "$root"/usr/lib/*-linux-*/pulseaudio "$root"/lib/*-linux-*; do
    LD_LIBRARY_PATH="$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
done
export LD_LIBRARY_PATH FONTCONFIG_FILE="$root/fonts.conf"
exec "$root/usr/lib/chromium/chromium" "$@"
WRAPPER
chmod +x "$wrapper.new"
"$wrapper.new" --version
mv "$wrapper.new" "$wrapper"
