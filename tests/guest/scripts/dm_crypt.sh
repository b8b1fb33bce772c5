#!/bin/sh
# Each line of /cases is a disk that holds /ours, and how to open it. It is left holding /theirs.
# shellcheck source-path=SCRIPTDIR source=checks.sh
. /checks.sh
export DM_DISABLE_UDEV=1

while read -r name arguments; do
    # shellcheck disable=SC2086 # They are several words.
    cryptsetup open --disable-locks $arguments "/dev/disk/$name" "$name" </line
    cmp /ours "/dev/mapper/$name" || fail "dm-crypt reads $name otherwise"
    dd if=/theirs of="/dev/mapper/$name" bs=64k oflag=direct conv=fsync status=none
    echo "exchanged $name"
done </cases
expect_no_kernel_errors
