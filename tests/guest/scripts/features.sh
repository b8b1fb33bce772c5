#!/bin/sh
# Each virtio-blk feature, on a disk named after it. /pattern is what the disks
# that have an image start with; the host inspects the images afterwards.
# shellcheck source-path=SCRIPTDIR source=checks.sh
. /checks.sh

expect_ring_layout

echo "serial and size"
expect_attribute serial serial "${SERIAL:?}"
expect_attribute serial size 6145
expect_attribute queues serial short

echo "read-only"
for disk in ro-device ro-file; do
    expect_attribute $disk ro 1
    cmp "/dev/disk/$disk" /pattern
    if dd if=/dev/zero of="/dev/disk/$disk" bs=4k count=1 oflag=direct 2>/dev/null; then
        fail "$disk took a write"
    fi
done
expect_attribute serial ro 0

echo "multiqueue"
expect "the number of queues" "$(find "$(sysfs queues)/mq" -mindepth 1 -maxdepth 1 | wc -l)" 2
device=$(basename "$(readlink "$(sysfs queues)/device")")
interrupts() {
    awk -v name="$device-req.$1" '$NF == name { print $2 + $3 }' /proc/interrupts
}
for queue in 0 1; do
    before=$(interrupts $queue)
    taskset -pc "$(cat "$(sysfs queues)/mq/$queue/cpu_list")" $$ >/dev/null
    round_trip queues
    [ "$(interrupts $queue)" -gt "$before" ] || fail "queue $queue raised no interrupt"
done
taskset -pc 0,1 $$ >/dev/null

echo "write cache"
expect_attribute uncached cache_type "write through"
round_trip uncached
expect_attribute cached cache_type "write back"
for mode in "write through" "write back" "write through"; do
    echo "$mode" >"$(sysfs cached)/cache_type"
    expect_attribute cached cache_type "$mode"
    expect_attribute cached queue/write_cache "$mode"
    round_trip cached
done

echo "discard"
blkdiscard --offset 1MiB --length 6MiB /dev/disk/discard

echo "write-zeroes"
cp /pattern /tmp/zeroed
dd if=/dev/zero of=/tmp/zeroed bs=512 seek=3 count=4099 conv=notrunc status=none
cp /pattern /dev/disk/zero-ram
for disk in zero-ram zero-file; do
    blkdiscard --zeroout --offset $((3 * 512)) --length $((4099 * 512)) "/dev/disk/$disk"
    [ "$(cat "$(sysfs $disk)/queue/write_zeroes_max_bytes")" -gt 0 ] || fail "$disk has no write-zeroes"
    dd if="/dev/disk/$disk" bs=1M iflag=direct status=none | cmp - /tmp/zeroed
done

echo "growth, behind a limit and with coalesced interrupts"
expect_attribute growing size 16384
echo "ready to grow"
until [ "$(cat "$(sysfs growing)/size")" = 32768 ]; do sleep 0.1; done
dd if=/pattern of=/dev/disk/growing bs=64k seek=128 oflag=direct status=none
cat /pattern /pattern >/tmp/twice
dd if=/dev/disk/growing bs=64k iflag=direct status=none | cmp - /tmp/twice

echo "the daemon as client"
round_trip client

expect_no_kernel_errors
