#!/bin/sh
# /commands sets up a protected VXLAN device for each case, with an echo server at 10.0.CASE.1.
# shellcheck source-path=SCRIPTDIR source=checks.sh
. /checks.sh

# busybox's shell prefers its own ip, which has no xfrm.
ip=/usr/local/bin/ip

# Linux takes ESP in UDP only at a socket with UDP_ENCAP set, which an IKE daemon would hold.
# shellcheck disable=SC2016
perl -e '
    for $family (2, 10) {
        socket($s[$family], $family, 2, 0) or die $!;
        setsockopt($s[$family], 41, 26, 1) if $family == 10;
        bind($s[$family], pack("Snx24", $family, 4500)) or die $!;
        setsockopt($s[$family], 17, 100, 2) or die $!;
    }
    fork or sleep;'

echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
$ip link set eth0 up
$ip -batch /commands
head -c 150000 /dev/urandom >/tmp/noise

# reach CASE
reach() {
    for _ in $(seq 60); do
        ping -q -c 1 -W 1 "10.0.$1.1" >/dev/null && return
    done
    fail "case $1 cannot ping: $(grep -v '	0$' /proc/net/xfrm_stat)"
}

for case in $(seq "${CASES:?}"); do
    reach "$case"
    # shellcheck disable=SC2094
    nc "10.0.$case.1" 5000 </tmp/noise | cmp - /tmp/noise || fail "TCP in case $case"
done

echo "ready for a restart"
read -r _
for case in $(seq "$CASES"); do
    reach "$case"
done

# Linux has met no forgery, and no sequence number twice.
for counter in XfrmInStateProtoError XfrmInStateSeqError; do
    expect $counter "$(awk "/^$counter/ { print \$2 }" /proc/net/xfrm_stat)" 0
done
expect_no_kernel_errors
