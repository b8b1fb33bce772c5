#!/bin/sh
# What a new user does with the only disk: makes a file system and keeps a file on it.
# shellcheck source-path=SCRIPTDIR source=checks.sh
. /checks.sh

head -c 4194304 /dev/urandom >/tmp/noise
mkfs.ext4 -q /dev/vda
mount -t ext4 /dev/vda /mnt
cp /tmp/noise /mnt/noise
umount /mnt

e2fsck -fn /dev/vda
mount -t ext4 /dev/vda /mnt
cmp /tmp/noise /mnt/noise
umount /mnt
expect_no_kernel_errors
