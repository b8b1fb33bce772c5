#!/bin/sh
# Each NIC is in a namespace of its own, named by the last byte of its address, so that what they
# exchange crosses the switch. network.rs says what each is.
# shellcheck source-path=SCRIPTDIR source=checks.sh
. /checks.sh

# busybox's shell prefers its own ip, which has no namespaces.
ip=/usr/local/bin/ip

# on NIC COMMAND...
on() {
    nic=$1
    shift
    nsenter -n"/run/netns/$nic" "$@"
}

mkdir -p /run/netns /var
ln -s /run /var/run
for link in /sys/class/net/eth*; do
    name=${link##*/}
    number=$(cut -c 17 "$link/address")
    expect "$name's RING_PACKED" "$(cut -c 35 "$link/device/features")" "${PACKED:?}"
    case $number in 3 | 4) offloads=0 ;; *) offloads=1 ;; esac
    expect "$name's GUEST_TSO4" "$(cut -c 8 "$link/device/features")" $offloads
    $ip netns add "$number"
    $ip link set "$name" netns "$number" name nic
    on "$number" $ip -batch - <<END
address add 10.0.0.$number/24 dev nic
address add fd00::$number/64 dev nic nodad
link set nic up
END
    on "$number" nc -ll -p 5000 -e sh /echo.sh &
done
head -c 1048576 /dev/urandom >/tmp/noise

# reach NIC ADDRESS [PING'S OPTIONS]
reach() {
    nic=$1 address=$2
    shift 2
    for _ in $(seq 60); do
        on "$nic" ping -q -c 1 -W 1 "$@" "$address" >/dev/null && return
    done
    fail "$nic cannot ping $address"
}

# stream NIC ADDRESS: the noise goes there and comes back.
stream() {
    reach "$1" "$2"
    # shellcheck disable=SC2094
    on "$1" nc "$2" 5000 </tmp/noise | cmp - /tmp/noise || fail "TCP from $1 to $2"
}

for network in 10.0.0. fd00::; do
    stream 1 ${network}2
    stream 1 ${network}3
done
stream 3 10.0.0.4
reach 6 10.0.0.5 -s 8972

for host in 101 102 103; do
    stream 1 10.0.0.$host
    stream 3 10.0.0.$host
done

on 5 ping -q -c 1 -W 1 10.0.0.1 >/dev/null && fail "VLAN 20 reaches VLAN 10"
on 1 $ip neighbour | grep '10.0.0.[56] ' && fail "VLAN 10 has heard VLAN 20"
on 6 $ip -batch - <<END
link add link nic name tagged type vlan id 10
address add 10.0.0.7/32 dev tagged
link set tagged up
route add 10.0.0.0/30 dev tagged
END
stream 6 10.0.0.1
stream 6 10.0.0.3

for number in 1 2 3 4; do
    # shellcheck disable=SC2016
    expect "$number's bad checksums" "$(on $number awk '/^Tcp: [0-9]/ { print $NF }' /proc/net/snmp)" 0
done

echo "ready for a restart"
read -r _
stream 1 10.0.0.3
expect_no_kernel_errors
