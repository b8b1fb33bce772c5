//! The rules over all ports. They run at every change, so each takes linear time.

use std::collections::{HashMap, HashSet};

use control_api::text::{quoted, suggest};
use engine::topology::{Id, Problem, Topology};
use vswitch::ConfigError;
use vswitch::host::Interface;

use super::KINDS;
use super::wiring::{Wiring, problem};
use crate::section;

pub fn conflicts(topology: &Topology) -> Vec<Problem> {
    let (mut problems, mut interfaces) = (Vec::new(), HashMap::new());
    // Most ports have no static address and are no mirror, and cost nothing more.
    let (mut with_macs, mut mirrors) = (Vec::new(), Vec::new());
    for (id, resource) in topology.section(section::PORT) {
        let Some(spec) = KINDS.iter().find_map(|kind| (kind.spec)(resource)) else { continue };
        if let Some(name) = spec.interface(id) {
            let other = interfaces.insert(name, id);
            problems
                .extend(check_interface(name, other).err().map(|it| it.under("interface").of(id)));
        }
        match spec.on_switch() {
            Some(wiring) if !wiring.mirror.is_empty() => mirrors.push((id, wiring)),
            Some(wiring) if !wiring.macs.is_empty() => with_macs.push((id, wiring)),
            _ => {}
        }
    }
    problems.extend(shared_macs(&with_macs));
    problems.extend(unknown_mirrored(topology, &mirrors));
    problems.extend(KINDS.iter().flat_map(|kind| (kind.conflicts)(topology)));
    problems
}

/// `other` is an earlier port on the same interface.
fn check_interface(name: &str, other: Option<&Id>) -> Result<(), Problem> {
    // Only a port's own name, which a TAP device takes by default, can be unfit here.
    Interface::check_name(name).map_err(Problem::from_error)?;
    other.map_or(Ok(()), |other| {
        let cause = format!("the interface {} is already used by {other}", quoted(name));
        Err(Problem::new(cause, "give each port its own"))
    })
}

/// Finds addresses that are static at two ports of one VLAN.
fn shared_macs(ports: &[(&Id, Wiring)]) -> Vec<Problem> {
    // The first port with each address, and from the second on the owner in each VLAN.
    let mut first = HashMap::with_capacity(ports.len());
    let (mut owners, mut problems) = (HashMap::new(), Vec::new());
    for (id, wiring) in ports {
        for mac in wiring.macs.iter().map(|mac| mac.0) {
            let key = (wiring.switch.as_str(), mac);
            let &mut (first_id, first_wiring) = first.entry(key).or_insert((id, wiring));
            if first_id == id {
                continue;
            }
            let by_vlan: &mut HashMap<_, _> = owners
                .entry(key)
                .or_insert_with(|| first_wiring.vlans().map(|vlan| (vlan, first_id)).collect());
            let others = wiring.vlans().map(|vlan| *by_vlan.entry(vlan).or_insert(id));
            if let Some(other) = others.filter(|other| *other != id).min() {
                let port = other.name.as_str().to_owned();
                problems.push(problem(ConfigError::MacTaken { mac, port }).of(id));
            }
        }
    }
    problems
}

/// Finds the names in `mirrors` that are of no ordinary port on the same switch.
fn unknown_mirrored(topology: &Topology, mirrors: &[(&Id, Wiring)]) -> Vec<Problem> {
    if mirrors.is_empty() {
        return Vec::new();
    }
    let ordinary = topology.section(section::PORT).filter_map(|(id, resource)| {
        let wiring = KINDS.iter().find_map(|kind| (kind.spec)(resource))?.on_switch()?;
        wiring.mirror.is_empty().then_some((wiring.switch.as_str(), id.name.as_str()))
    });
    let (ordinary, mut problems): (HashSet<_>, _) = (ordinary.collect(), Vec::new());
    for (id, wiring) in mirrors {
        let switch = wiring.switch.as_str();
        for name in wiring.mirror.iter().map(|name| name.as_str()) {
            if name != "*" && !ordinary.contains(&(switch, name)) {
                let siblings = ordinary.iter().filter(|(other, _)| *other == switch);
                let mut known: Vec<_> = siblings.map(|&(_, name)| name).collect();
                known.sort_unstable();
                known.push("*");
                let cause = format!("its switch has no port {} to mirror", quoted(name));
                problems.push(Problem::new(cause, suggest(name, &known)).under("mirror").of(id));
            }
        }
    }
    problems
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::examples::topology;
    use control_api::text::list;

    fn verdict(a: &str, b: &str) -> String {
        let port = |name, keys| format!("port.{name} = {{ kind = 'tap', switch = 's', {keys} }}\n");
        list(conflicts(&topology(&(port("a", a) + &port("b", b)))))
    }

    #[test]
    fn an_address_is_static_at_one_port_of_a_vlan() {
        let with = |vlans| format!("macs = ['02:00:00:00:00:01'], {vlans}");
        assert_eq!(verdict(&with("vlan = 1"), &with("vlan = 2")), "");
        assert_eq!(verdict(&with("trunk = ['1-4', '3-6']"), &with("isolated = true")), "");
        assert_ne!(verdict(&with("trunk = [0, 4]"), &with("isolated = true")), "");
        let clash = verdict(&with("vlan = 7"), &with("trunk = ['5-9']"));
        assert!(
            clash.starts_with("port.b.macs: 02:00:00:00:00:01 belongs to port \"a\""),
            "{clash}"
        );
    }

    #[test]
    fn a_tap_port_whose_name_no_interface_can_have_needs_another_for_it() {
        let port = |keys| format!("port.sixteen-letters1 = {{ kind = 'tap', switch = 's'{keys} }}");
        assert!(list(conflicts(&topology(&port("")))).contains("interface: \"sixteen-letters1\""));
        assert!(conflicts(&topology(&port(", interface = 'short'"))).is_empty());
    }

    #[test]
    fn an_interface_has_one_port_and_a_mirror_names_ports_that_exist() {
        assert!(verdict("vlan = 1", "interface = 'a'").contains("already used by port.a"));
        assert_eq!(verdict("mirror = ['b', '*']", "vlan = 1"), "");
        assert!(verdict("mirror = ['c']", "vlan = 1").contains("no port \"c\" to mirror"));
    }
}
