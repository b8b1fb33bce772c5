#!/bin/bash
# Records first-boot.xz, the block trace that the benchmark suite `disk` replays: a Debian guest boots
# for the first time, grows its root filesystem, installs packages from a second disk, and shuts down.
#
# Usage, as root: record.sh FOLDER
# FOLDER takes about 1 GiB. The guest's image is built there unless an earlier run has left it.
# It needs Debian's mmdebstrap, e2fsprogs, nbdkit, libnbd-bin, qemu-system-x86 and xz-utils.
#
# The trace is text, with offsets and lengths in sectors of 512 bytes:
#   disk LENGTH                     the size of the guest's disk
#   image LENGTH                    the size of the image that the disk starts as
#   data OFFSET LENGTH              a part of the image that is not a hole
#   KIND OFFSET LENGTH OVERLAP      a request: read, write, zero, trim or flush
# Requests are in the order of their arrival. OVERLAP counts those that arrived before it completed.
set -euo pipefail

suite=bookworm
system=systemd-sysv,udev,dbus,openssh-server,linux-image-cloud-amd64
packages='nginx git curl rsync'
image_bytes=$((2 << 30))
disk_bytes=$((20 << 30))

trace=$(dirname "$(realpath "$0")")/first-boot.xz
mkdir -p "${1:?usage: record.sh FOLDER}"
cd "$1"

build_image() {
    rm -rf root debs
    mkdir debs
    mmdebstrap --variant=apt --include="$system" \
        --customize-hook="chroot \$1 apt-get install --yes --download-only $packages" \
        --customize-hook="sync-out /var/cache/apt/archives debs" "$suite" root
    cp root/boot/vmlinuz-* vmlinuz
    cp root/boot/initrd.img-* initrd

    # As in Debian's cloud images, the first boot makes the machine's identity and grows its root.
    echo uninitialized >root/etc/machine-id
    rm root/etc/ssh/ssh_host_*
    echo '/dev/vda / ext4 rw,discard,errors=remount-ro,x-systemd.growfs 0 1' >root/etc/fstab
    echo '/dev/vdb /mnt ext4 ro 0 0' >>root/etc/fstab
    ln -sf /dev/null root/etc/systemd/system/systemd-firstboot.service
    cat >root/etc/systemd/system/provision.service <<'END'
[Unit]
After=multi-user.target
SuccessAction=poweroff
FailureAction=poweroff

[Service]
Type=oneshot
Environment=DEBIAN_FRONTEND=noninteractive
StandardOutput=journal+console
ExecStart=ssh-keygen -A
ExecStart=sh -c 'apt-get install --yes /mnt/*.deb'
ExecStart=echo the packages are installed
END
    mke2fs -q -F -t ext4 -d debs debs.raw 256M
    mke2fs -q -F -t ext4 -d root dense.raw "$((image_bytes >> 10))k"
    cp --sparse=always dense.raw image.raw
    rm -rf root debs dense.raw
}

# An emulated guest is so slow that an undelayed disk would finish each request before the next came.
# Discards and zeroing are limited to the 16 MiB that qemu-storage-daemon takes in a replay.
run_guest() {
    cp --sparse=always image.raw disk.raw
    truncate --size="$disk_bytes" disk.raw
    # shellcheck disable=SC2016 # nbdkit sets $unixsocket.
    nbdkit --unix - --filter=log --filter=delay file disk.raw logfile=requests.log \
        rdelay=1ms wdelay=1ms --run '
        qemu-system-x86_64 -accel tcg -m 1G -nodefaults -no-reboot -display none \
            -serial file:console.log -kernel vmlinuz -initrd initrd -device virtio-rng \
            -append "root=/dev/vda console=ttyS0 quiet systemd.wants=provision.service" \
            -blockdev "nbd,node-name=root,server.type=unix,server.path=$unixsocket,discard=unmap" \
            -device virtio-blk,drive=root,request-merging=off \
            -global virtio-blk-device.max-discard-sectors=32768 \
            -global virtio-blk-device.max-write-zeroes-sectors=32768 \
            -drive file=debs.raw,format=raw,if=none,id=debs,readonly=on -device virtio-blk,drive=debs'
    rm disk.raw
    if ! grep -q 'the packages are installed' console.log; then
        echo "the guest did not install its packages; see $PWD/console.log" >&2
        exit 1
    fi
}

# nbdkit logs `DATE TIME CONNECTION Write id=7 offset=0x0 count=0x200`, and later `...Write id=7`.
print_requests() {
    local -a requests arrival overlaps
    local kind id offset count arrived=0
    while read -r _ _ _ kind id offset count _; do
        case $kind in
        Read | Write | Zero | Trim | Flush)
            [[ $kind != Flush ]] || offset=0 count=0
            arrival[${id#id=}]=$arrived
            requests[arrived++]="${kind,} $((${offset#offset=} / 512)) $((${count#count=} / 512))"
            ;;
        ...Read | ...Write | ...Zero | ...Trim | ...Flush)
            id=${arrival[${id#id=}]}
            overlaps[id]=$((arrived - id - 1))
            ;;
        esac
    done <requests.log
    for id in "${!requests[@]}"; do
        echo "${requests[id]} ${overlaps[id]}"
    done
}

[[ -e image.raw ]] || build_image
run_guest
{
    echo "disk $((disk_bytes / 512))"
    echo "image $((image_bytes / 512))"
    nbdinfo --map -- [ nbdkit --readonly file image.raw ] |
        awk '$4 == "data" { print "data", $1 / 512, $2 / 512 }'
    print_requests
} | xz --best >"$trace"
