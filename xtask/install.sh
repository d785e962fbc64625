#!/bin/sh
# Installs the packages given as arguments. The tests start servers of their own, so the services
# named in $SERVICES and $UNITS start neither now nor at the next boot.
set -eu
export DEBIAN_FRONTEND=noninteractive

# A policy that exists already is the administrator's, and stands.
policy=/usr/sbin/policy-rc.d
if [ ! -e "$policy" ] && [ ! -L "$policy" ]; then
    trap 'rm -f "$policy"' EXIT
    trap 'exit 1' HUP INT TERM
    printf '#!/bin/sh\nexit 101\n' >"$policy"
    chmod 755 "$policy"
fi

apt-get update -qq || echo 'Some package lists could not be updated; going on with the rest.' >&2
apt-get install -qq --no-install-recommends --no-remove -o DPkg::Lock::Timeout=120 "$@"

for service in ${SERVICES-}; do
    update-rc.d "$service" disable || echo "Could not keep $service from starting at boot." >&2
done
for unit in ${UNITS-}; do
    systemctl disable "$unit" || echo "Could not keep $unit from starting at boot." >&2
done
