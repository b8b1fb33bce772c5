//! Has the card give an uplink its guests' frames.
//!
//! Not every VF can be promiscuous, so each address behind the uplink also gets one of the card's
//! filters. Those stay in the kernel while the daemon is away.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sriov::{Error, Interface};
use virtio_devices::HostPort;
use vswitch::{FdbEntry, Switch, Task};

use super::running::VfTarget;
use crate::Context;
use crate::sriov::repeat;
use engine::topology::Problem;

type Mac = [u8; 6];

/// How soon an address gets its filter once it has sent to the wire, and how soon otherwise.
const SHORT_INTERVAL: Duration = Duration::from_millis(100);
const LONG_INTERVAL: Duration = Duration::from_secs(1);

/// A large table is read less often, so that this takes at most one part in so many of a core.
const IDLE_RATIO: u32 = 100;

/// IPv6 asks for neighbours at this prefix and an address's last three bytes (RFC 4291, 2.7.1).
const SOLICITED: [u8; 3] = [0x33, 0x33, 0xff];
const ALL_NODES: Mac = [0x33, 0x33, 0, 0, 0, 1];

pub(super) struct FilterSync {
    warning: Arc<Mutex<Option<String>>>,
    _task: Task,
}

impl FilterSync {
    pub(super) fn start(
        cx: &Context,
        switch: Switch,
        host: Arc<HostPort>,
        target: Arc<VfTarget>,
    ) -> Result<Self, Problem> {
        let (name, warning) = (cx.id.name.as_str().to_owned(), Arc::new(Mutex::new(None)));
        let (shared, mut sent, mut due) = (warning.clone(), 0, Instant::now());
        let _task = repeat(cx, move || {
            let (now, before) = (Instant::now(), sent);
            sent = host.port().stats().frames_out;
            if sent == before && now < due {
                return SHORT_INTERVAL;
            }
            // The port says itself if the interface is away.
            let synced = target.interface().ok().map(|it| sync(&it, &switch.fdb(now), &name));
            let message =
                synced.and_then(|synced| synced.unwrap_or_else(|it| Some(it.to_string())));
            *shared.lock() = message;
            due = now + LONG_INTERVAL;
            (now.elapsed() * IDLE_RATIO).clamp(SHORT_INTERVAL, 2 * LONG_INTERVAL)
        })?;
        Ok(Self { warning, _task })
    }

    pub(super) fn warning(&self) -> Option<String> {
        self.warning.lock().clone()
    }
}

fn is_unicast(mac: &Mac) -> bool {
    mac[0] & 1 == 0
}

/// Returns a warning if some addresses are left without a filter.
fn sync(interface: &Interface, fdb: &[FdbEntry], uplink: &str) -> Result<Option<String>, Error> {
    let (own, room) = (interface.address()?, interface.max_filters());
    let present = interface.filters()?.into_iter().filter(is_unicast).collect();
    let known = fdb.iter().map(|it| (&*it.port, it.mac.octets(), it.age.is_none()));
    let (chosen, wanted) = choose(known.filter(|&(_, mac, _)| mac != own), uplink, &present, room);
    accept(interface, &chosen)?;
    Ok((wanted > room).then(|| {
        format!(
            "its VF has filters for {room} of {wanted} addresses, and gets the others' frames only \
             if the card lets it be promiscuous; list those that matter in their ports' macs"
        )
    }))
}

/// Gives the interface just these unicast filters, and the multicast ones by which IPv6 finds their
/// link-local addresses and that of the interface.
pub(super) fn accept(interface: &Interface, macs: &[Mac]) -> Result<(), Error> {
    let solicited = |[.., d, e, f]: Mac| [SOLICITED[0], SOLICITED[1], SOLICITED[2], d, e, f];
    let groups = macs.iter().copied().chain([interface.address()?]).map(solicited);
    let wanted: BTreeSet<_> = macs.iter().copied().chain(groups).chain([ALL_NODES]).collect();
    let present: BTreeSet<_> = interface.filters()?.into_iter().collect();
    // The other groups are the kernel's own.
    let stale =
        present.difference(&wanted).filter(|it| is_unicast(it) || it.starts_with(&SOLICITED));
    let mut changes =
        stale.map(|&mac| (mac, false)).chain(wanted.difference(&present).map(|&mac| (mac, true)));
    changes.try_for_each(|(mac, accept)| interface.set_filter(mac, accept))
}

/// Picks up to `room` addresses among those `known` as a port, an address and whether that is
/// static. Returns them, and how many there were to pick from.
///
/// Static ones come first. Ports take turns, so that one guest cannot crowd out another. A filter
/// that is `present` for a forgotten address stays while there is room, as its guest may only be
/// silent, and goes once the address is heard from the wire.
fn choose<'a>(
    known: impl Iterator<Item = (&'a str, Mac, bool)>,
    uplink: &str,
    present: &BTreeSet<Mac>,
    room: usize,
) -> (Vec<Mac>, usize) {
    let (mut by_port, mut forgotten) = (BTreeMap::<_, BTreeSet<_>>::new(), present.clone());
    for (port, mac, is_static) in known {
        forgotten.remove(&mac);
        if port != uplink {
            by_port.entry(port).or_default().insert((!is_static, !present.contains(&mac), mac));
        }
    }
    let turns = by_port.into_values().flat_map(|macs| macs.into_iter().enumerate());
    let mut ranked: Vec<_> =
        turns.map(|(turn, (learned, new, mac))| (learned, turn, new, mac)).collect();
    ranked.sort_unstable();
    let mut seen = BTreeSet::new();
    let ranked: Vec<_> =
        ranked.into_iter().map(|(.., mac)| mac).filter(|&mac| seen.insert(mac)).collect();
    (ranked.into_iter().chain(forgotten).take(room).collect(), seen.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(known: &[(&str, u8, bool)], present: &[u8]) -> Vec<u8> {
        let mac = |last| [2, 0, 0, 0, 0, last];
        let known = known.iter().map(|&(port, last, is_static)| (port, mac(last), is_static));
        let present = present.iter().copied().map(mac).collect();
        choose(known, "uplink", &present, 3).0.into_iter().map(|mac| mac[5]).collect()
    }

    #[test]
    fn a_guest_with_many_addresses_crowds_out_no_other() {
        let mut known: Vec<_> = (1..100).map(|last| ("greedy", last, false)).collect();
        known.extend([("modest", 200, false), ("listed", 201, true)]);
        assert_eq!(chosen(&known, &[7, 8, 9]), [201, 7, 200]);
    }

    #[test]
    fn a_silent_guest_keeps_its_filter_until_it_is_heard_from_the_wire() {
        assert_eq!(chosen(&[("a", 1, false)], &[2, 3]), [1, 2, 3]);
        assert_eq!(chosen(&[("a", 1, false), ("uplink", 2, false)], &[2, 3]), [1, 3]);
    }
}
