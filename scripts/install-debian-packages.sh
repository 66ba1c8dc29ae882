#!/bin/sh
# Installs the Debian packages given as arguments, as root, and leaves their services neither running nor enabled.
set -eu

policy=/usr/sbin/policy-rc.d
saved=$policy.before-lock-tests

services() { find /etc/init.d -maxdepth 1 -type f 2>/dev/null | sort; }
enabled_units() { find /etc/systemd/system -type l -path '*.wants/*' 2>/dev/null | sort; }
services_before=$(services)
units_before=$(enabled_units)

restore() {
  rm -f "$policy"
  if [ -e "$saved" ] || [ -L "$saved" ]; then mv "$saved" "$policy"; fi
  # Packages enable their services whatever the policy says. Only what this run added is switched off.
  for service in $(services | grep -vxF "$services_before"); do
    update-rc.d "${service##*/}" disable || true
  done
  for unit in $(enabled_units | grep -vxF "$units_before"); do
    rm -f "$unit"
  done
}

if [ -e "$policy" ] || [ -L "$policy" ]; then mv "$policy" "$saved"; fi
trap restore EXIT
trap 'exit 130' HUP INT TERM
# Debian's packages ask this program before they start a service, and 101 means no.
printf '#!/bin/sh\nexit 101\n' >"$policy"
chmod 755 "$policy"

export DEBIAN_FRONTEND=noninteractive
apt-get update -qq
apt-get install -qq --no-install-recommends --no-upgrade --no-remove "$@" >/dev/null
