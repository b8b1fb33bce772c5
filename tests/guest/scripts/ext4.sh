#!/bin/sh
# On every disk at once: ext4, fio's verification, a trim, a remount and e2fsck.
# shellcheck source-path=SCRIPTDIR source=checks.sh
. /checks.sh

expect_ring_layout
expect_feature ram INDIRECT_DESC 1
expect_feature ram EVENT_IDX 1
for disk in plain-ring no-indirect; do expect_feature $disk INDIRECT_DESC 0; done
for disk in plain-ring no-event-idx; do expect_feature $disk EVENT_IDX 0; done
expect_attribute ram queue/logical_block_size 512
expect_attribute big-blocks queue/logical_block_size 4096

disks=$(ls /dev/disk)

# Small direct requests, many at a time, then big ones through the page cache.
cat >/tmp/jobs.fio <<END
[global]
verify=crc32c
verify_fatal=1
verify_state_save=0
rw=randwrite
thread
group_reporting
END
for disk in $disks; do
    mkfs.ext4 -q -b 4096 -E nodiscard "/dev/disk/$disk"
    mkdir "/mnt/$disk"
    mount -t ext4 "/dev/disk/$disk" "/mnt/$disk"
    cat >>/tmp/jobs.fio <<END
[$disk-direct]
filename=/mnt/$disk/direct
size=6M
bsrange=4k-64k
direct=1
ioengine=libaio
iodepth=16
fsync=64
[$disk-buffered]
filename=/mnt/$disk/buffered
size=4M
bsrange=64k-1M
end_fsync=1
END
done
fio --eta=never /tmp/jobs.fio

for disk in $disks; do
    echo "written by the guest" >"/mnt/$disk/greeting"
    fstrim "/mnt/$disk"
    umount "/mnt/$disk"
    e2fsck -fn "/dev/disk/$disk"
    mount -t ext4 "/dev/disk/$disk" "/mnt/$disk"
done

# Nothing is cached now, and the trim must have spared every block in use.
fio --eta=never --verify_only /tmp/jobs.fio
for disk in $disks; do
    umount "/mnt/$disk"
done
expect_no_kernel_errors
