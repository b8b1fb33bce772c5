#!/bin/sh
# What the SCSI scripts start with. A LUN is known by its serial number.
# shellcheck source-path=SCRIPTDIR source=checks.sh
. /checks.sh

# device SERIAL: prints the LUN's directory in sysfs, and fails unless it has a disk.
device() {
    for page in /sys/block/sd*/device/vpd_pg80; do
        [ "$(tail -c +5 "$page" 2>/dev/null)" != "$1" ] || { readlink -f "${page%/*}" && return; }
    done
    return 1
}

# await WHAT COMMAND...: the kernel scans, and takes events, in the background.
await() {
    what=$1
    shift
    IFS=. read -r began _ </proc/uptime
    until "$@" >/dev/null; do
        IFS=. read -r now _ </proc/uptime
        [ $((now - began)) -lt 120 ] ||
            fail "gave up waiting for $what; the sockets are $(cat /proc/net/tcp)"
        sleep 0.1
    done
}

# link SERIAL...: waits for each LUN, and puts it under /dev/disk.
link() {
    for serial; do
        await "$serial" device "$serial"
        ln -s "/dev/$(ls "$(device "$serial")/block")" "/dev/disk/$serial"
        await "the node of $serial" test -b "/dev/disk/$serial"
    done
}

# generic SERIAL: prints the node for its raw commands.
generic() {
    echo "/dev/$(ls "$(device "$1")/scsi_generic")"
}
