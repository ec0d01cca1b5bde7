#!/usr/bin/env bash
# Install Debian packages without starting or enabling the services that they bring.
set -euo pipefail

policy=/usr/sbin/policy-rc.d
if [[ ! -e $policy ]]; then
  printf '#!/bin/sh\nexit 101\n' >"$policy"
  chmod +x "$policy"
  trap 'rm -f "$policy"' EXIT
fi

new=()
for package in "$@"; do
  dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null | grep -qx installed ||
    new+=("$package")
done
[[ ${#new[@]} -gt 0 ]] || exit 0

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "${new[@]}" >/dev/null
for package in "${new[@]}"; do
  systemctl disable "$package" >/dev/null 2>&1 || true # most packages have no service
done
