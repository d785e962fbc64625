#!/usr/bin/busybox sh
# shellcheck shell=sh
# The guest's first process: it runs the tests that are its arguments, says how each ended, and stops the machine.
export PATH=/usr/bin:/bin PRODUCT_DIR=/usr/bin
busybox mkdir -p /bin /dev /proc /sys /tmp
/usr/bin/busybox --install -s /bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
for module in /modules/*.ko; do
    insmod "$module"
done
dmesg -c >/dev/null
echo "guest: Linux $(uname -r)"

# Shows where every program's threads are in the kernel, before it kills the test.
end_if_late() {
    sleep "$GUEST_SECONDS"
    echo "The test is still running after $GUEST_SECONDS s."
    for thread in /proc/[0-9]*/task/*; do
        [ -e "$thread/exe" ] && echo "$(cut -d ' ' -f 1-3 "$thread/stat") $(cut -d ' ' -f 2 "$thread/stack" | xargs)"
    done
    kill -KILL "$1"
}

for test; do
    echo "guest: start $test"
    guest-test --color never --quiet --nocapture --exact "$test" &
    harness=$!
    end_if_late "$harness" &
    wait "$harness"
    status=$?
    kill $! 2>/dev/null
    # Loading the driver again gives the next test new NICs, whatever this one did to them.
    rmmod "$GUEST_DRIVER" && insmod /modules/*-"$GUEST_DRIVER".ko
    # An oops or a warning fails the test too.
    if dmesg -c | grep -A 40 -E 'BUG: [^s]|WARNING: |Oops'; then
        status=1
    fi
    echo "guest: status $status"
done

# Setting the terminal waits until the output has left. An orderly stop would take seconds.
stty onlcr
echo b >/proc/sysrq-trigger
