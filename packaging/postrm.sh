#!/bin/sh
set -e
if [ "$1" = remove ] && [ -z "$DPKG_ROOT" ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
fi

# /var/lib/vhost-target may hold guests' disks, so it stays, with the user who owns it.
if [ "$1" = purge ] && command -v deb-systemd-helper >/dev/null; then
    deb-systemd-helper purge vhost-target.service >/dev/null || true
fi
