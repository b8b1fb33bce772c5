#!/bin/sh
# Runs fio's verification on every disk while the host kills the daemon. Prints
# "busy N" when every disk has made progress, then waits for "again" or "stop".
# shellcheck source-path=SCRIPTDIR source=checks.sh
. /checks.sh

expect_ring_layout

# The disks are too big to be written twice over, so a lost write reads as
# zeroes. Each write is read back within 128 more, and flushes keep slow
# requests in flight among the fast ones.
set --
for link in /dev/disk/*; do
    set -- "$@" "--name=${link##*/}" "--filename=$link"
done
fio --thread --ioengine=libaio --direct=1 --iodepth=32 --rw=randwrite --bsrange=4k-32k --fsync=24 \
    --verify=crc32c --verify_backlog=128 --verify_fatal=1 --verify_state_save=0 \
    --eta=never --exitall_on_error --trigger-file=/tmp/stop "$@" </dev/null &
fio=$!

writes() {
    awk '{ print $5 }' "$(sysfs "$1")/stat"
}

wait_for_progress() {
    for link in /dev/disk/*; do
        enough=$(($(writes "${link##*/}") + 400))
        while [ "$(writes "${link##*/}")" -lt $enough ]; do
            kill -0 $fio || fail "fio ended early"
            sleep 0.1
        done
    done
}

round=0
order=again
while [ "$order" = again ]; do
    wait_for_progress
    echo "busy $round"
    round=$((round + 1))
    read -r order
done

# fio ends only when every request has come back, so one that was lost hangs here.
cd /tmp
touch stop
wait $fio
expect_no_kernel_errors
