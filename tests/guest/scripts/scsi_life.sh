#!/bin/sh
# Looks at the LUNs, then runs ext4 under fio's verification while the host changes them.
# shellcheck source-path=SCRIPTDIR source=scsi.sh
. /scsi.sh

# says TEXT COMMAND...
says() {
    text=$1
    shift
    "$@" >/tmp/said
    grep -q "$text" /tmp/said || fail "$* did not say '$text': $(cat /tmp/said)"
}

address() {
    basename "$(device "$1")" | cut -d : -f 3-
}

setting() {
    cat "$(device "$1")"/scsi_disk/*/"$2"
}

has_sectors() {
    [ "$(cat "$(sysfs arriving)/size")" = "$1" ]
}

is_gone() {
    ! device "$1"
}

link image big-blocks guarded leaving
expect "the rings" "$(cut -c 35 /sys/bus/virtio/devices/*/features | xargs)" "0 1"
# Linux takes the bits that say "flat addressing" for part of the number.
expect "the addresses" "$(address image) $(address big-blocks)" "0:1 3:$((0x4000 + 300))"
expect_attribute image device/wwid "naa.$WWN"
expect_attribute image queue/rotational 0
expect_attribute image queue/fua 1
expect_attribute image queue/discard_granularity 4096
expect_attribute big-blocks queue/logical_block_size 4096
expect_attribute guarded ro 1
expect "the caches" "$(setting image cache_type), $(setting guarded cache_type)" "write back, write through"
expect "the provisioning" "$(setting image provisioning_mode)" unmap

says "0x$WWN" sg_vpd --page=di "$(generic image)"
says "Maximum compare and write length: 255" sg_vpd --page=bl "$(generic image)"
says "Provisioning type: 2" sg_vpd --page=lbpv "$(generic image)"
says "Caching, page_control: current" sg_modes --all "$(generic image)"
sg_reset --device --no-escalate "$(generic image)"
echo "write through" >"$(echo "$(device big-blocks)"/scsi_disk/*/cache_type)"
expect_attribute big-blocks queue/write_cache "write through"

set --
for disk in image big-blocks; do
    mkfs.ext4 -q -b 4096 -E nodiscard /dev/disk/$disk
    mkdir /mnt/$disk
    mount -t ext4 /dev/disk/$disk /mnt/$disk
    set -- "$@" --name=$disk --filename=/mnt/$disk/data
done
load() {
    fio --thread --ioengine=libaio --direct=1 --iodepth=16 --rw=randwrite --bsrange=4k-64k \
        --size=6M --fsync=32 --verify=crc32c --verify_fatal=1 --verify_state_save=0 \
        --eta=never --output=/tmp/fio "$@" </dev/null || fail "fio failed: $(cat /tmp/fio)"
}
(until [ -e /tmp/stop ]; do load --loops=2 "$@"; done) &
loading=$!
await "fio to start" test -s /mnt/big-blocks/data
echo busy

link arriving
await "the removal" is_gone leaving
expect "the addresses" "$(address image) $(address arriving)" "0:1 0:2"
round_trip arriving
echo plugged
await "the new size" has_sectors 6144
echo grown
read -r sectors
await "the size after a restart" has_sectors "$sectors"
dd if=/dev/disk/arriving of=/dev/null skip=$((sectors - 1)) count=1 iflag=direct status=none
expect "the caches" "$(setting image cache_type), $(setting big-blocks cache_type)" "write back, write through"

touch /tmp/stop
wait $loading
for disk in image big-blocks; do
    fstrim /mnt/$disk
    umount /mnt/$disk
    e2fsck -fn /dev/disk/$disk
    mount -t ext4 /dev/disk/$disk /mnt/$disk
done
load --verify_only "$@"
expect_no_kernel_errors
