//! The rules between a `vf` port and its physical function.

use sriov::Driver;

use super::VfSpec;
use crate::sriov::SriovSpec;
use engine::topology::{Id, Problem, Topology};

pub(super) fn conflicts(topology: &Topology) -> Vec<Problem> {
    let conflicts = topology.section(crate::section::PORT).filter_map(|(id, resource)| {
        let port = resource.spec::<VfSpec>()?;
        let card = topology.resources.get(&port.pf())?.spec()?;
        Some(conflict(id, port, card)?.of(id))
    });
    conflicts.collect()
}

fn conflict(id: &Id, port: &VfSpec, card: &SriovSpec) -> Option<Problem> {
    let (pf, nth) = (port.pf(), port.vf());
    let problem = |key, cause: String, remedy| Some(Problem::new(cause, remedy).under(key));
    let Some(vf) = card.vf(nth) else {
        let cause = format!("{pf} would have {} VFs, and so no VF {nth}", card.count());
        return problem("vf", cause, "count from 0, or give it more");
    };
    if let Some(other) = card.claims.get(&nth).filter(|claim| claim.port != *id) {
        return problem(
            "vf",
            format!("the VF is already used by {}", other.port),
            "give each its own",
        );
    }
    if vf.driver.0.is_vfio() || vf.driver.0 == Driver::Unbound {
        let cause = format!("a port needs VF {nth} of {pf} on its kernel driver");
        return problem("vf", cause, "remove the VF's driver, or choose another VF");
    }
    if port.nic.is_none() {
        let cause =
            format!("an uplink sends from its guests' addresses, which {pf} forbids VF {nth}");
        return problem("vf", cause, "remove its spoof_check")
            .filter(|_| vf.spoof_check == Some(true));
    }
    if let Some(mac) =
        vf.mac.filter(|mac| port.keys.macs.iter().any(|own| own != mac)).map(|mac| mac.0)
    {
        return problem("macs", format!("VF {nth} of {pf} has the address {mac}"), "give just one");
    }
    let tagged = |vf: usize| (card.mac(vf), card.vf(vf).map(|keys| keys.vlan));
    let duplicate =
        (0..card.count()).find(|&other| other != nth && tagged(other) == tagged(nth))?;
    problem("macs", format!("VF {duplicate} of {pf} has this address too"), "give each its own")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value as Json, json};

    use engine::topology::{Topology, rules};

    fn verdict(vfs: &str, keys: Json) -> String {
        let mut port = json!({ "kind": "vf", "pf": "e", "vf": 0 });
        port.as_object_mut().unwrap().extend(keys.as_object().cloned().unwrap());
        let uplink = json!({ "kind": "vf", "pf": "e", "vf": 1, "switch": "s" });
        let ports = json!({ "a": uplink, "b": port });
        let all = json!({ "switch": { "s": {} }, "sriov": { "e": { "vfs": vfs } }, "port": ports });
        let checked = Topology::read(&crate::registry(), &all, None).and_then(|topology| {
            assert_eq!(
                Topology::read(&crate::registry(), &topology.write(), None).as_ref(),
                Ok(&topology)
            );
            rules::check(&crate::registry(), &topology)
        });
        checked.err().map(|problems| problems.to_string()).unwrap_or_default()
    }

    #[test]
    fn a_port_is_an_uplink_or_a_guests_and_has_a_vf_that_suits_it() {
        assert_eq!(verdict(";", json!({ "switch": "s", "trunk": [7], "socket": null })), "");
        assert_eq!(verdict("spoof_check=on;", json!({ "socket": "/s", "queues": 2 })), "");
        let (mac, other) = ("02:00:00:00:00:01", "02:00:00:00:00:02");
        for (vfs, keys, message) in [
            (";", json!({}), ": \"switch\" or \"socket\" is missing"),
            (";", json!({ "switch": "s", "socket": "/s" }), ".socket: an uplink has no guest"),
            (";", json!({ "socket": "/s", "vlan": 7 }), ".vlan: a VF that is wired"),
            (";", json!({ "socket": "/s", "macs": [mac, other] }), ".macs: a guest that"),
            (";", json!({ "socket": "/s", "pf": "f" }), ".pf: there is no sriov named"),
            (";", json!({ "socket": "/s", "vf": 2 }), ".vf: sriov.e would have 2 VFs"),
            (";", json!({ "socket": "/s", "vf": 1 }), ".vf: the VF is already used by port.a"),
            ("driver=vfio-pci;", json!({ "socket": "/s" }), ".vf: a port needs"),
            ("spoof_check=on;", json!({ "switch": "s" }), ".vf: an uplink sends"),
            (&format!("mac={mac};"), json!({ "socket": "/s", "macs": other }), ".macs: VF 0"),
            (&format!(";mac={mac}"), json!({ "socket": "/s", "macs": mac }), ".macs: VF 1"),
        ] {
            let verdict = verdict(vfs, keys);
            assert!(verdict.starts_with(&format!("port.b{message}")), "{verdict}");
        }
    }
}
