#!/bin/sh
# Runs the daemon on a DAX filesystem and on device DAX, each with an NVDIMM on
# either of two nodes, and then spoils a block under a mirror of each.
# shellcheck source-path=SCRIPTDIR source=checks.sh
. /checks.sh

export VHOST_TARGET_CONTROL=/tmp/control
cd /tmp

# says TEXT COMMAND...: waits until the command prints that.
says() {
    text=$1
    shift
    for _ in $(seq 600); do
        "$@" >said 2>&1 || true
        ! grep -q -- "$text" said || return 0
        sleep 0.1
    done
    fail "'$*' never said '$text', but: $(cat said log)"
}

client() {
    ORDER="$*" /usr/local/bin/client --ignored --exact raid::client >said 2>&1 ||
        fail "the client, at '$*': $(cat said log)"
}

start() {
    vhost-target run --state-dir state "$@" >out 2>log &
    daemon=$!
    says '^ready' cat out
}

says region3 ls /sys/bus/nd/devices
for region in /sys/bus/nd/devices/region?; do
    number=${region##*region}
    node=$(cat "$region/numa_node")
    if [ -d "/mnt/$node" ]; then
        ndctl create-namespace -f -e "namespace$number.0" -m devdax -M mem -a 4k >/dev/null
        says "dax$number.0" ls /dev
        ln -s "/dev/dax$number.0" "dax$node"
    else
        ndctl create-namespace -f -e "namespace$number.0" -m fsdax -M mem >/dev/null
        says "pmem$number" ls /dev
        mkdir "/mnt/$node"
        mke2fs -q -t ext4 -b 4096 -O ^has_journal -E nodiscard "/dev/pmem$number"
        mount -o dax "/dev/pmem$number" "/mnt/$node"
        echo "pmem$number" >"disk$node"
    fi
done

cat >topology.toml <<'END'
version = 1
cores = [0, 1]
bdev.f0 = { kind = "pmem", path = "/mnt/0/f", size = "4MiB" }
bdev.f1 = { kind = "pmem", path = "/mnt/1/f", size = "4MiB" }
bdev.d0 = { kind = "pmem", path = "dax0" }
bdev.d1 = { kind = "pmem", path = "dax1" }
bdev.fs = { kind = "raid", level = "raid1", members = ["f0", "f1"] }
bdev.dev = { kind = "raid", level = "raid1", members = ["d0", "d1"] }
bdev.g0 = { kind = "pmem", path = "/mnt/1/g0", size = "2MiB" }
bdev.g1 = { kind = "pmem", path = "/mnt/1/g1", size = "2MiB" }
bdev.g2 = { kind = "pmem", path = "/mnt/1/g2", size = "2MiB" }
bdev.far = { kind = "raid", level = "raid5", members = ["g0", "g1", "g2"] }
blk.fs = { bdev = "fs", socket = "fs.sock", cores = [0] }
blk.dev = { bdev = "dev", socket = "dev.sock", cores = [0] }
blk.far = { bdev = "far", socket = "far.sock" }
END
start topology.toml
says 'f0 .*running, map-sync' vhost-target status
says 'd1 .*running, devdax' vhost-target status
client fill 1 fs.sock dev.sock far.sock

# A free queue goes to its data. The mirrors are served on node 0, whose members are spoilt
# below, and half of their writes are remote.
says 'NUMA: [1-9][0-9]* local and 0 remote' vhost-target raid status far
says '^f1  *1  *active  *1 ' vhost-target raid status fs
says '^d0  *0  *active  *0 ' vhost-target raid status dev
says 'NUMA: 256 local and 256 remote' vhost-target raid status dev
client check 1 dev.sock
says 'NUMA: 512 local and 256 remote' vhost-target raid status dev

# The block layer knows a bad block, and the next fault on it raises SIGBUS.
kill -9 $daemon
wait $daemon || true
sync
block=$(debugfs -R "bmap f 128" "/dev/$(cat disk0)" 2>/dev/null)
echo "$((block * 8)) 8" >"/sys/block/$(cat disk0)/badblocks"
start
client check 1 fs.sock far.sock
says 'f0: pages that have faulted' vhost-target status
says '^f0  *0  *[a-z]*  *0  *[1-9]' vhost-target raid status fs

# Memory failure reports one in device DAX. No machine check follows, so it must signal at once.
client check 1 dev.sock
echo 1 >/proc/sys/vm/memory_failure_early_kill
mount -t debugfs debug /sys/kernel/debug
device=$(basename "$(readlink dax0)")
echo $(($(cat "/sys/bus/dax/devices/$device/resource") / 4096 + 1024 + 128)) \
    >/sys/kernel/debug/hwpoison/corrupt-pfn
client check 1 dev.sock
says 'd0: pages that have faulted' vhost-target status
client fill 2 fs.sock dev.sock
client check 2 fs.sock dev.sock
vhost-target raid status
kill $daemon
wait $daemon
