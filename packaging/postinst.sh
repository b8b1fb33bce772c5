#!/bin/sh
set -e
[ "$1" = configure ] || exit 0
unit=vhost-target.service

systemd-sysusers ${DPKG_ROOT:+--root="$DPKG_ROOT"} vhost-target.conf

# True of a first installation too, and false once an administrator has disabled the unit.
if deb-systemd-helper --quiet was-enabled $unit; then
    deb-systemd-helper enable $unit >/dev/null || true
else
    deb-systemd-helper update-state $unit >/dev/null || true
fi

if [ -z "$DPKG_ROOT" ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
    # Never a restart: a reload hands the running guests over to the new program.
    if systemctl --quiet is-active $unit; then
        deb-systemd-invoke reload $unit ||
            echo "vhost-target: the old daemon still serves; see journalctl -u $unit" >&2
    else
        deb-systemd-invoke start $unit || true
    fi
fi
