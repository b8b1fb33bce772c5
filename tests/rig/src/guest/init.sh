#!/bin/sh
# A guest's first process. ttyS0 is the kernel's console, ttyS1 is the script's
# input and output, and ttyS2 carries its exit status.
export PATH=/usr/local/bin:/bin

mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
exec </dev/ttyS1 >/dev/ttyS1 2>&1
stty -opost -echo 115200

prepare() {
    for module in /modules/*.ko; do
        insmod "$module" || return
    done
    # A disk is known by its PCI slot, so that its serial is left for tests to check.
    mkdir /dev/disk
    while read -r name slot; do
        node=$(ls "/sys/bus/pci/devices/0000:00:$slot.0"/virtio*/block) || return
        ln -s "/dev/$node" "/dev/disk/$name"
    done </etc/disks
}

prepare && /script
status=$?
stty -echo # Waits until the output has drained.
echo "$status" >/dev/ttyS2
echo b >/proc/sysrq-trigger
