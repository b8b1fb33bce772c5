#!/bin/sh
# ext4 on a thin volume, while the host takes a snapshot, kills the daemon and grows the volume.
# shellcheck source-path=SCRIPTDIR source=checks.sh
. /checks.sh

# pause LINE: lets the host have its turn.
pause() {
    echo "$1"
    read -r _
}

expect_attribute root queue/discard_granularity 4096
mkfs.ext4 -q -b 4096 /dev/disk/root
mkdir /mnt/root
mount -t ext4 /dev/disk/root /mnt/root
echo "before the snapshot" >/mnt/root/greeting
head -c 25165824 /dev/zero >/mnt/root/ballast
sync
pause "written"

rm /mnt/root/ballast
sync
fstrim /mnt/root
pause "trimmed"

echo "after the snapshot" >/mnt/root/greeting
cat >/tmp/job.fio <<END
[job]
filename=/mnt/root/data
size=12M
rw=randwrite
bsrange=4k-64k
direct=1
ioengine=libaio
iodepth=16
verify=crc32c
verify_fatal=1
verify_state_save=0
END
fio --eta=never /tmp/job.fio
# Nothing has flushed those writes.
pause "ready to be killed"
fio --eta=never --verify_only /tmp/job.fio

echo "ready to grow"
until [ "$(cat "$(sysfs root)/size")" = 262144 ]; do sleep 0.1; done
dd if=/dev/disk/root bs=1M skip=127 iflag=direct status=none | cmp -n 1048576 - /dev/zero
umount /mnt/root
e2fsck -fn /dev/disk/root

expect_no_kernel_errors
