#!/bin/sh
# What every guest script starts with. A DISK is a name under /dev/disk.
set -eu

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# expect WHAT ACTUAL WANTED
expect() {
    [ "$2" = "$3" ] || fail "$1 is '$2', not '$3'"
}

# sysfs DISK: prints its directory.
sysfs() {
    echo "/sys/block/$(basename "$(readlink "/dev/disk/$1")")"
}

# expect_attribute DISK FILE WANTED
expect_attribute() {
    expect "$1's $2" "$(cat "$(sysfs "$1")/$2")" "$3"
}

# expect_feature DISK NAME 0|1: whether driver and device agreed on it (virtio 1.2, 6).
expect_feature() {
    case $2 in
    INDIRECT_DESC) bit=28 ;;
    EVENT_IDX) bit=29 ;;
    RING_PACKED) bit=34 ;;
    *) fail "unknown feature $2" ;;
    esac
    expect "$1's $2" "$(cut -c $((bit + 1)) "$(sysfs "$1")/device/features")" "$3"
}

# Asking for packed rings is not enough: QEMU quietly falls back to split ones.
expect_ring_layout() {
    for link in /dev/disk/*; do
        expect_feature "${link##*/}" RING_PACKED "${PACKED:?}"
    done
}

# The kernel hides some failures, such as by writing zeroes itself.
expect_no_kernel_errors() {
    if dmesg | grep -E 'error, dev vd|I/O error|EXT4-fs (error|warning)|virtio.*(not a head|out of range)'; then
        fail "the kernel logged errors"
    fi
}

# round_trip DISK: a MiB of noise, written and read past the page cache.
round_trip() {
    head -c 1048576 /dev/urandom >/tmp/noise
    dd if=/tmp/noise of="/dev/disk/$1" bs=64k oflag=direct conv=fsync status=none
    dd if="/dev/disk/$1" bs=256k count=4 iflag=direct status=none | cmp - /tmp/noise
}
