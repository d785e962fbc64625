#!/usr/bin/busybox sh
# shellcheck shell=sh
# The guest's first process: it runs the test, says how that ended, and switches the machine off.
export PATH=/usr/bin:/bin
busybox mkdir -p /bin /dev /proc /sys /tmp
/usr/bin/busybox --install -s /bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
for module in /modules/*.ko; do
    insmod "$module"
done

echo "guest kernel: $(uname -r)"
PRODUCT_DIR=/usr/bin guest-test --color never --test-threads 1 --nocapture
echo "guest exit status: $?"
poweroff -f
