#!/bin/sh
# Makes a file system on each disk, and keeps a file on it.
# shellcheck source-path=SCRIPTDIR source=../guest/scripts/checks.sh
. /checks.sh

head -c 1048576 /dev/urandom >/tmp/noise
for disk in /dev/disk/*; do
    mkfs.ext4 -q "$disk" 32M
    mount -t ext4 "$disk" /mnt
    cp /tmp/noise /mnt/noise
    umount /mnt

    e2fsck -fn "$disk"
    mount -t ext4 "$disk" /mnt
    cmp /tmp/noise /mnt/noise
    umount /mnt
done
expect_no_kernel_errors
