#!/bin/sh
# Runs fio's verification on every disk while the host kills the daemon. Prints
# "busy N" when every disk has made progress, then waits for "again" or "stop".
# shellcheck source-path=SCRIPTDIR source=checks.sh
. /checks.sh

expect_ring_layout

# No block is written twice, so a lost write reads as zeroes. Each write is read
# back within 128 more, and flushes keep slow requests in flight among the fast
# ones. Random offsets would add only an image that takes minutes to delete.
set --
for link in /dev/disk/*; do
    set -- "$@" "--name=${link##*/}" "--filename=$link"
    echo 2 >"$(sysfs "${link##*/}")/queue/nomerges"
done
fio --thread --ioengine=libaio --direct=1 --iodepth=32 --rw=write --bsrange=4k-32k --fsync=24 \
    --verify=crc32c --verify_backlog=128 --verify_fatal=1 --verify_state_save=0 \
    --eta=never --exitall_on_error --trigger-file=/tmp/stop "$@" </dev/null &
fio=$!

writes() {
    awk '{ print $5 }' "$(sysfs "$1")/stat"
}

# await WHAT COMMAND...: a request that the daemon lost shows as a stall.
await() {
    what=$1
    shift
    deadline=$(($(date +%s) + 120))
    until "$@"; do
        [ "$(date +%s)" -lt $deadline ] ||
            fail "gave up waiting for $what; in flight: $(grep . /sys/block/vd*/inflight)"
        sleep 0.1
    done
}

fio_ended() {
    ! kill -0 $fio 2>/dev/null
}

# has_written DISK COUNT
has_written() {
    ! fio_ended || fail "fio ended early"
    [ "$(writes "$1")" -ge "$2" ]
}

round=0
order=again
while [ "$order" = again ]; do
    for link in /dev/disk/*; do
        disk=${link##*/}
        await "writes to $disk" has_written "$disk" $(($(writes "$disk") + 400))
    done
    echo "busy $round"
    round=$((round + 1))
    read -r order
done

# fio ends only when every request has come back.
touch /tmp/stop
await "fio to end" fio_ended
wait $fio
expect_no_kernel_errors
