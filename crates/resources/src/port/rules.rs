//! What ports must agree on among themselves.

use std::collections::{BTreeMap, HashMap};

use vswitch::ConfigError;
use vswitch::host::Interface;

use super::netdev::NetdevSpec;
use super::tap::TapSpec;
use super::vf::VfSpec;
use super::vhost_user::NicSpec;
use super::vxlan::VxlanSpec;
use super::wiring::{Wiring, problem};
use control_api::text::{quoted, suggest};
use engine::topology::{Id, Problem, Resource, Topology};

/// A port's wiring, and the host's interface that it takes.
fn parts<'a>(id: &'a Id, resource: &'a Resource) -> Option<(Wiring<'a>, Option<&'a str>)> {
    let nic = resource.spec::<NicSpec>().map(|nic| (nic.wiring(), None));
    let tap = || resource.spec::<TapSpec>().map(|tap| (tap.wiring(), Some(tap.interface(id))));
    let netdev =
        || resource.spec::<NetdevSpec>().map(|own| (own.wiring(), Some(&*own.interface.0)));
    let vxlan = || resource.spec::<VxlanSpec>().map(|own| (own.wiring(), None));
    let vf = || Some((resource.spec::<VfSpec>()?.uplink()?, None));
    nic.or_else(tap).or_else(netdev).or_else(vxlan).or_else(vf)
}

pub fn conflicts(topology: &Topology) -> Vec<Problem> {
    let all = topology.section(crate::section::PORT);
    let ports: Vec<_> = all.filter_map(|(id, resource)| Some((id, parts(id, resource)?))).collect();
    let mut problems = Vec::new();
    let mut interfaces = BTreeMap::new();
    let mut owners = HashMap::<_, Vec<(&Id, &Wiring)>>::new();
    for (id, (wiring, interface)) in &ports {
        // Only a port's own name, which a TAP device takes by default, can get here and be unfit.
        if let Some(Err(error)) = interface.map(Interface::check_name) {
            problems.push(Problem::from_error(error).under("interface").of(id));
        }
        if let Some((name, other)) =
            interface.and_then(|name| Some((name, interfaces.insert(name, id)?)))
        {
            let cause = format!("the interface {} is already used by {other}", quoted(name));
            problems.push(Problem::new(cause, "give each port its own").under("interface").of(id));
        }
        for mac in wiring.macs.iter().map(|mac| mac.0) {
            let earlier = owners.entry((wiring.switch.as_str(), mac)).or_default();
            let clashes = |other: &Wiring| wiring.config().clash(&other.config()).is_some();
            if let Some((other, _)) =
                earlier.iter().find(|(other, own)| other != id && clashes(own))
            {
                let port = other.name.as_str().to_owned();
                problems.push(problem(ConfigError::MacTaken { mac, port }).of(id));
            }
            earlier.push((id, wiring));
        }
        for name in wiring.mirror.iter().map(|name| name.as_str()).filter(|&name| name != "*") {
            let others = ports
                .iter()
                .filter(|(_, (own, _))| own.switch == wiring.switch && own.mirror.is_empty());
            let known: Vec<_> = others.map(|(id, _)| id.name.as_str()).chain(["*"]).collect();
            if !known.contains(&name) {
                let cause = format!("its switch has no port {} to mirror", quoted(name));
                problems.push(Problem::new(cause, suggest(name, &known)).under("mirror").of(id));
            }
        }
    }
    problems.extend(super::vxlan::conflicts(topology));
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
