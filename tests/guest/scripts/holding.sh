#!/bin/sh
# Writes more to its blk and scsi disks than their pool can take, and checks all of it.
# shellcheck source-path=SCRIPTDIR source=scsi.sh
. /scsi.sh

link lun-split lun-packed
expect "the rings" "$(cut -c 35 /sys/bus/virtio/devices/*/features | sort | xargs)" "0 0 1 1"
head -c 4194304 /dev/urandom >/tmp/noise
for disk in /dev/disk/*; do
    dd if=/tmp/noise of="$disk" bs=64k count=1 oflag=direct conv=fsync status=none
done
echo "ready to write"

writers=
for disk in /dev/disk/*; do
    dd if=/tmp/noise of="$disk" bs=1M conv=fsync status=none &
    writers="$writers $!"
done
for writer in $writers; do
    wait "$writer" || fail "a write failed"
done
for disk in /dev/disk/*; do
    dd if="$disk" bs=1M count=4 iflag=direct status=none | cmp - /tmp/noise
done
expect_no_kernel_errors
