#!/bin/sh
# Runs every SCSI suite of iscsi-test-cu, half of them on each of two LUNs at once.
# shellcheck source-path=SCRIPTDIR source=scsi.sh
. /scsi.sh

link a b ro
iscsi-test-cu --list | grep -E '^SCSI\.[^.]+$' | grep -v ReadOnly >/tmp/suites
# It exits with 1 if a test fails, which the host finds in what it printed.
run() {
    iscsi-test-cu --dataloss --test="$2" "$(generic "$1")" >"/tmp/report-$1" 2>&1 || true
}
run a "$(awk 'NR % 2' /tmp/suites | paste -s -d ,)" &
run b "$(awk 'NR % 2 == 0' /tmp/suites | paste -s -d ,)" &
run ro SCSI.ReadOnly
wait
cat /tmp/report-*
