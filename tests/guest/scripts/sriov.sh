#!/bin/sh
# eth0 is the card. The far end of its wire is in the namespace "wire", and pings each user of a VF.
# shellcheck source-path=SCRIPTDIR source=checks.sh
. /checks.sh

# busybox's shell prefers its own ip, which knows no VFs.
ip=/usr/local/bin/ip
card=/sys/class/net/eth0/device
export VHOST_TARGET_CONTROL=/run/control.sock

step() {
    echo "== $(cut -d ' ' -f 1 /proc/uptime) s: $*"
}

# on NAMESPACE COMMAND...
on() {
    namespace=$1
    shift
    nsenter -n"/run/netns/$namespace" "$@"
}

# eventually COMMAND...
eventually() {
    deadline=$(($(date +%s) + 60))
    while [ "$(date +%s)" -lt $deadline ]; do
        "$@" >/dev/null 2>&1 && return
        sleep 0.2
    done
    tail -n 20 /tmp/*.log
    vhost-target status
    vhost-target stats
    fail "never: $*"
}

# pings NAMESPACE ADDRESS [PING'S OPTIONS]
pings() {
    namespace=$1 address=$2
    shift 2
    on "$namespace" ping -q -c 1 -W 1 "$@" "$address" >/dev/null
}

# says PATTERN COMMAND...
says() {
    pattern=$1
    shift
    "$@" >/tmp/said 2>&1 || fail "$*: $(cat /tmp/said)"
    grep -q -e "$pattern" /tmp/said || fail "$* did not say '$pattern': $(cat /tmp/said)"
}

# vf_has NUMBER PATTERN: by ip's account, not ours.
vf_has() {
    $ip link show eth0 | grep "vf $1 " | grep -q -e "$2"
}

driver() {
    basename "$(readlink "$card/virtfn$1/driver")"
}

state() {
    $ip link show eth0 | grep ' vf '
    stat -c %N $card/virtfn*/driver
}

# refuses PATTERN ARGUMENT...
refuses() {
    pattern=$1 before=$(state)
    shift
    vhost-target "$@" 2>/tmp/said && fail "$* was accepted"
    grep -q -e "$pattern" /tmp/said || fail "$* did not say '$pattern': $(cat /tmp/said)"
    expect "the card after $*" "$(state)" "$before"
}

# Notes how the card is, for untouched.
remember() {
    remembered=$(state && cat $card/virtfn[23]/net/*/ifindex)
    dmesg -c >/dev/null
}

# untouched BY
untouched() {
    expect "the card after $1" "$(state && cat $card/virtfn[23]/net/*/ifindex)" "$remembered"
    # igb logs each setting, even one that changes nothing. An untrusted igbvf asks in vain for filters.
    if dmesg | grep -e igb -e vfio | grep -v "VF 2 requested MAC filter"; then
        fail "$1 touched the card"
    fi
}

start() {
    : >/tmp/ready
    vhost-target run --state-dir /tmp/state "$@" >/tmp/ready 2>>/tmp/daemon.log &
    daemon=$!
    eventually grep -q ^ready /tmp/ready
}

# stop SIGNAL
stop() {
    kill "-$1" $daemon
    wait $daemon 2>/dev/null || expect "the daemon's end" "$1" KILL
}

# frames PORT KEY
frames() {
    vhost-target stats --json | sed -n "/\"$1\": {/,/}/s/.*\"$2\": \([0-9]*\).*/\1/p"
}

mkdir -p /run/netns /var
ln -s /run /var/run
echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
for namespace in wire tenant host; do
    $ip netns add $namespace
    on $namespace sh -c 'echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6'
done
# testpmd answers every ARP request, so all neighbours are static.
$ip link set eth1 netns wire
on wire $ip -batch - <<END
link set eth1 address 02:00:00:00:00:01 up
address add 10.0.0.1/24 dev eth1
link add link eth1 name seven up type vlan id 7
address add 10.0.7.1/24 dev seven
neighbour add 10.0.7.10 lladdr 02:00:00:00:00:10 dev seven
neighbour add 10.0.7.99 lladdr 02:00:00:00:00:99 dev seven
neighbour add 10.0.0.10 lladdr 02:00:00:00:00:10 dev eth1
neighbour add 10.0.0.12 lladdr 02:00:00:00:00:12 dev eth1
neighbour add 10.0.0.21 lladdr 02:00:00:00:00:21 dev eth1
neighbour add 10.0.0.22 lladdr 02:00:00:00:00:22 dev eth1
END

step "VFs are there when the daemon is ready"
cat >/tmp/first.toml <<END
[sriov.eth0]
vfs = [
  { mac = "02:00:00:00:00:10", vlan = 7, max_tx_rate = 500 },
  { mac = "02:00:00:00:00:11", driver = "vfio-pci" },
]
END
vhost-target check /tmp/first.toml
expect "the count after a check" "$(cat $card/sriov_numvfs)" 0
start /tmp/first.toml
expect "the drivers" "$(driver 0) $(driver 1)" "igbvf vfio-pci"
vf_has 0 "02:00:00:00:00:10 .*vlan 7,.* 500Mbps" || fail "$(state)"
says "no changes" vhost-target apply /tmp/first.toml

step "what igb refuses is named, and taken back"
refuses "vfs.0.min_tx_rate: igb refuses" set sriov eth0 --vfs 'min_tx_rate=10;'
refuses "vfs.1.link_state: igb refuses" set sriov eth0 --vfs 'vlan=9;link_state=down'
refuses "vfs.2.vlan_protocol: igb refuses" set sriov eth0 --vfs ';;vlan=9,vlan_protocol=802.1ad'
refuses "can have 7 VFs, not 8" set sriov eth0 --count 8

step "the number changes, and ports take VFs"
cat >/tmp/second.toml <<END
sriov.eth0.count = 4
sriov.eth0.vfs = [
  { mac = "02:00:00:00:00:10", vlan = 7 },
  { driver = "vfio-pci", owner = "1234:99" },
]
switch.br0 = {}
[port]
wired = { kind = "vf", pf = "eth0", vf = 2, socket = "wired", mode = "client", macs = ["02:00:00:00:00:12"] }
uplink = { kind = "vf", pf = "eth0", vf = 3, switch = "br0" }
listed = { kind = "vhost-user", switch = "br0", socket = "listed", mode = "client", macs = ["02:00:00:00:00:21"] }
unlisted = { kind = "vhost-user", switch = "br0", socket = "unlisted", mode = "client" }
tap = { kind = "tap", switch = "br0" }
END
says "would update sriov.eth0" vhost-target apply /tmp/second.toml --dry-run
expect "the count after a dry run" "$(cat $card/sriov_numvfs)" 2
vhost-target apply /tmp/second.toml
expect "the count" "$(cat $card/sriov_numvfs)" 4
vf_has 3 "spoof checking off.*trust on" || fail "$(state)"
group=$(basename "$(readlink $card/virtfn1/iommu_group)")
expect "the VFIO node" "$(stat -c %u:%g:%a "/dev/vfio/$group")" 1234:99:660

# testpmd answers pings on the VF that vmm-args names, and as the guest of three vhost-user ports.
passed=$(vhost-target vmm-args eth0/1 | sed 's/.*host=\([^,]*\).*/\1/')
nic() {
    echo "--vdev=net_virtio_user$1,path=/tmp/$1,server=1,mac=02:00:00:00:00:$2"
}
mkfifo /tmp/orders
testpmd --no-huge --no-shconf --no-telemetry -m 64 --iova-mode=va -l 0-1 -a "$passed" \
    "$(nic wired 12)" "$(nic listed 21)" "$(nic unlisted 22)" \
    -- --forward-mode=icmpecho --total-num-mbufs=4096 --rxd=128 --txd=128 --no-mlockall \
    --disable-link-check </tmp/orders >/tmp/testpmd.log 2>&1 &
testpmd=$!
exec 3>/tmp/orders

step "the card applies a VF's address and VLAN"
tenant=$(ls $card/virtfn0/net)
$ip link set "$tenant" netns tenant
on tenant $ip -batch - <<END
link set $tenant up
address add 10.0.7.10/24 dev $tenant
address add 10.0.7.99/24 dev $tenant
address add 10.0.0.10/24 dev $tenant
neighbour add 10.0.0.1 lladdr 02:00:00:00:00:01 dev $tenant
neighbour add 10.0.7.1 lladdr 02:00:00:00:00:01 dev $tenant
END
eventually pings wire 10.0.7.10
pings wire 10.0.7.99 && fail "the VF gets another address's frames"
pings wire 10.0.0.10 && fail "the VF is outside its VLAN"
sed -i 's/, vlan = 7//' /tmp/second.toml
vhost-target apply /tmp/second.toml
eventually pings wire 10.0.0.10
pings wire 10.0.7.10 && fail "the VF is still in its VLAN"

step "frames cross a VF that is passed through, one that is wired, and an uplink"
eventually pings wire 10.0.0.12 -s 1472
eventually pings wire 10.0.0.21 -s 1472
chosen=$($ip link show eth0 | awk '/vf 1 / { print $4 }')
on wire $ip neighbour add 10.0.0.11 lladdr "$chosen" dev eth1
eventually pings wire 10.0.0.11
pings wire 10.0.0.22 && fail "the card accepts an address that no one has shown"
# Every port of testpmd answers this ARP request, and so the switch learns the last address.
pings wire 10.0.0.200 || true
eventually pings wire 10.0.0.22

step "guests go on through both kinds of port after a kill"
remember
stop KILL
start
eventually pings wire 10.0.0.12
eventually pings wire 10.0.0.21
untouched "a kill"

step "frames between a switch's ports stay off the card"
$ip link set tap netns host
on host $ip -batch - <<END
link set tap up
address add 10.0.0.2/24 dev tap
neighbour add 10.0.0.21 lladdr 02:00:00:00:00:21 dev tap
END
before=$(frames uplink frames_out)
eventually pings host 10.0.0.21
expect "the uplink's frames" "$(frames uplink frames_out)" "${before:?}"

step "a VF in use is never destroyed"
# Its polling would take half of the emulated machine.
kill -STOP $testpmd
vhost-target sriov list | tee /tmp/list
grep -q "^eth0/1 .* vfio-pci .* $group .*testpmd (pid $testpmd)" /tmp/list || fail "VF 1's user"
grep -q "^eth0/3 .* port.uplink" /tmp/list || fail "VF 3's user"
refuses "VF 0 is in use by another network namespace" set sriov eth0 --count 5
refuses "VF 1 is in use by testpmd (pid $testpmd)" set sriov eth0 --vfs 'mac=02:00:00:00:00:10;'
says "^line-rate  *1  *this host" vhost-target sriov advise --chain frame=64
says "^eth0  *running  *4  *1  *2$" vhost-target status
says 'sriov_vfs_passed_through{name="eth0"} 1' vhost-target metrics
vhost-target doctor | grep -q "SR-IOV on eth0" || fail "doctor does not see the card"

step "a change from outside outlasts an upgrade, shows in a plan, and is put back"
$ip link set eth0 vf 0 max_tx_rate 100
remember
vhost-target upgrade --drain-timeout 60s
kill -CONT $testpmd
eventually pings wire 10.0.0.12
eventually pings wire 10.0.0.21
kill -STOP $testpmd
says "would update sriov.eth0" vhost-target apply /tmp/second.toml --dry-run
untouched "an upgrade and a dry run"
vhost-target apply /tmp/second.toml
vf_has 0 100Mbps && fail "$(state)"
says "no changes" vhost-target apply /tmp/second.toml

step "a stop or a kill disturbs no VF"
remember
# testpmd can crash on connections that came and went while it was stopped.
rm /tmp/wired /tmp/listed /tmp/unlisted
stop TERM
eventually pings wire 10.0.0.10
start
stop KILL
start /tmp/second.toml
untouched "a restart"
kill -CONT $testpmd
eventually pings wire 10.0.0.11
# The new daemon has not learned this address, whose filter is still there.
$ip link set tap netns host
on host $ip -batch - <<END
link set tap address 02:00:00:00:00:22 up
address add 10.0.0.22/24 dev tap
neighbour add 10.0.0.1 lladdr 02:00:00:00:00:01 dev tap
END
eventually pings wire 10.0.0.22

step "a released VF is reset"
kill -KILL $testpmd
wait $testpmd 2>/dev/null || true
eventually vf_has 1 "link/ether 00:00:00:00:00:00"
on tenant $ip link set "$tenant" netns 1
refuses "VF 2 is in use by port.wired" set sriov eth0 --count 5

step "VFs and their ports come back, though the host has made other VFs"
stop TERM
echo 0 >$card/sriov_numvfs
echo 3 >$card/sriov_numvfs
start
expect "the drivers" "$(driver 1) $(driver 3)" "vfio-pci igbvf"
vf_has 2 02:00:00:00:00:12 || fail "$(state)"
is_up() {
    vhost-target metrics | grep -q "resource_up{.*name=\"$1\".*} 1"
}
eventually is_up wired
eventually is_up uplink

step "a port gives its VF up, and VFs go with their table"
sed -i '/kind = "vf"/d' /tmp/second.toml
vhost-target apply /tmp/second.toml --prune
vf_has 2 02:00:00:00:00:12 && fail "$(state)"
vf_has 3 "spoof checking on.*trust off" || fail "$(state)"
exec 4<"/dev/vfio/$(basename "$(readlink $card/virtfn1/iommu_group)")"
refuses "VF 1 is in use by .*--force" delete sriov eth0
exec 4<&-
vhost-target delete sriov eth0
expect "the count at the end" "$(cat $card/sriov_numvfs)" 0
stop TERM
step "done"
