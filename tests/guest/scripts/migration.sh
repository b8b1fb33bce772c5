#!/bin/sh
# Runs fio's verification on blk and scsi disks, and a TCP stream through the host's echo. Prints
# "busy N" when all have made progress, then waits for "again", "drop scsi" or "stop".
# shellcheck source-path=SCRIPTDIR source=scsi.sh
. /scsi.sh

link lun-split lun-packed
expect "the rings" "$(cut -c 35 /sys/bus/virtio/devices/*/features | sort | xargs)" "0 0 0 1 1 1"
echo online_movable >/sys/devices/system/memory/auto_online_blocks

# The second NIC sends nothing, so only an announcement tells a switch where it is.
echo 1 >/proc/sys/net/ipv6/conf/all/disable_ipv6
echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
ip link set eth1 up
ip address add 10.0.0.2/24 dev eth0
ip link set eth0 up
await "the host" ping -q -c 1 -W 1 10.0.0.1
head -c 100003 /dev/urandom >/tmp/noise
mkfifo /tmp/copy
md5sum </tmp/copy >/tmp/sent &
until [ -e /tmp/stop ]; do cat /tmp/noise; done | tee /tmp/copy | nc 10.0.0.1 5000 | md5sum >/tmp/echoed &

# load NAME DISK...: no block is written twice, so a lost write reads as something else.
load() {
    name=$1
    shift
    for disk; do
        set -- "$@" "--name=$disk" "--filename=/dev/disk/$disk"
        shift
    done
    status=0
    fio --thread --ioengine=libaio --direct=1 --iodepth=16 --rw=write --bsrange=4k-32k --fsync=24 \
        --verify=crc32c --verify_backlog=32 --verify_fatal=1 --verify_state_save=0 --eta=never \
        --exitall_on_error --trigger-file="/tmp/stop-$name" --output="/tmp/$name.log" "$@" \
        </dev/null || status=$?
    echo $status >"/tmp/$name.ended"
}

# end NAME: fio ends only when every request has come back.
end() {
    touch "/tmp/stop-$1"
    await "fio to end on $1" test -s "/tmp/$1.ended"
    [ "$(cat "/tmp/$1.ended")" = 0 ] || fail "fio failed on $1: $(cat "/tmp/$1.log")"
}

load blk split packed &
load scsi lun-split lun-packed &

# has_passed FILE COUNT: by its first number.
has_passed() {
    [ ! -e /tmp/blk.ended ] || fail "fio ended early: $(cat /tmp/blk.log)"
    read -r count _ <"$1"
    [ "$count" -ge "$2" ]
}

# advance FILE:COUNT...: waits until each has grown by that much from now.
advance() {
    for step; do
        read -r count _ <"${step%:*}"
        set -- "$@" "${step%:*}:$((count + ${step##*:}))"
        shift
    done
    for goal; do
        await "${goal%:*} to grow" has_passed "${goal%:*}" "${goal##*:}"
    done
}

stream=/sys/class/net/eth0/statistics/rx_bytes:100000
set -- "$(sysfs lun-split)/stat:40" "$(sysfs lun-packed)/stat:40" \
    "$(sysfs split)/stat:40" "$(sysfs packed)/stat:40" $stream
round=0
order=again
until [ "$order" = stop ]; do
    if [ "$order" = "drop scsi" ]; then
        end scsi
        shift 2
    fi
    advance "$@"
    echo "busy $round"
    round=$((round + 1))
    read -r order
done

touch /tmp/stop
end blk
end scsi
await "the stream to end" test -s /tmp/echoed
expect "what came back" "$(cat /tmp/echoed)" "$(cat /tmp/sent)"
expect_no_kernel_errors
