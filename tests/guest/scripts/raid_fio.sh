#!/bin/sh
# Runs fio's verification on every disk while the host changes the arrays. Prints
# "busy N" when every disk has made progress, then waits for "again" or "stop".
# shellcheck source-path=SCRIPTDIR source=checks.sh
. /checks.sh

# Each pass has its own pattern, so an old block is never taken for a new one.
verify() {
    seed=$1
    shift
    for link in /dev/disk/*; do
        set -- "$@" "--name=${link##*/}" "--filename=$link"
    done
    fio --thread --ioengine=libaio --direct=1 --iodepth=16 --rw=randwrite --bsrange=4k-64k \
        --size=4m --fsync=24 --verify=pattern --verify_pattern="%o\"pass $seed\"" --verify_fatal=1 \
        --verify_state_save=0 --eta=never --exitall_on_error --output=/tmp/fio "$@" </dev/null ||
        fail "fio: $(cat /tmp/fio)"
}

passes() {
    pass=0
    until [ -e /tmp/stop ]; do
        pass=$((pass + 1))
        verify $pass
        echo $pass >/tmp/next
        mv /tmp/next /tmp/passes
    done
}
echo 0 >/tmp/passes
passes &
fio=$!

round=0
order=again
while [ "$order" = again ]; do
    before=$(cat /tmp/passes)
    while [ "$(cat /tmp/passes)" = "$before" ]; do
        kill -0 $fio || fail "fio ended early"
        sleep 0.1
    done
    echo "busy $round"
    round=$((round + 1))
    read -r order
done

touch /tmp/stop
wait $fio
expect_no_kernel_errors
