#!/bin/sh
# Makes what privileged.rs tests on, and runs it.
set -e
mkdir -p /tmp /small-tmpfs /small-ext4
echo 8 >/proc/sys/vm/nr_hugepages
mount -t tmpfs -o size=2M tmpfs /small-tmpfs

truncate -s 8M /tmp/device /tmp/filesystem
/usr/local/bin/losetup --sector-size 4096 /dev/loop0 /tmp/device
/usr/local/bin/losetup /dev/loop1 /tmp/filesystem
mkfs.ext4 -q /dev/loop1
mount -t ext4 /dev/loop1 /small-ext4

exec "$VHOST_TARGET_TEST_GUEST" privileged
