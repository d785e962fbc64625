#!/bin/sh
# Bridges two taps in a new network namespace, and runs its arguments there. Unlike a hub in QEMU,
# a tap has several queues, and carries GSO packets and unfinished checksums.
set -eu

ip link add cable type bridge mcast_snooping 0
for tap in tap1 tap2; do
    ip tuntap add "$tap" mode tap multi_queue vnet_hdr
    ip link set "$tap" master cable
done
# With no address, the namespace sends nothing of its own.
for link in cable tap1 tap2; do
    ip link set "$link" addrgenmode none
    ip link set "$link" up
done
exec "$@"
