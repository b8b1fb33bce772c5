//! The topology for one of the advisor's layouts.

use sriov::advisor::Layout;

const WORDS: [(&str, Layout); 3] =
    [("vf", Layout::Vf), ("switch", Layout::Switch), ("mixed", Layout::Mixed)];

pub(super) fn word(layout: Layout) -> &'static str {
    WORDS.iter().find(|(_, own)| *own == layout).map_or("other", |(word, _)| word)
}

pub(super) fn parse(text: &str) -> Result<Layout, &'static str> {
    let found = WORDS.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
    found.map(|&(_, layout)| layout).ok_or("use one of vf, switch, mixed")
}

/// The topology for chains of these `lengths` on the card `pf`, and how many VFs it has.
pub(super) fn topology(layout: Layout, pf: &str, lengths: &[u16]) -> (String, usize) {
    let (pf, mut vfs, mut ports) = (toml::Value::from(pf), Vec::new(), String::new());
    if layout == Layout::Switch {
        vfs.push("{}, # the uplink".to_owned());
        ports += &format!("\n[port.uplink]\nkind = \"vf\"\nswitch = \"br0\"\npf = {pf}\nvf = 0\n");
    }
    for (chain, &length) in (1_u16..).zip(lengths) {
        for vm in 1..=length {
            let (name, [high, low]) = (format!("chain{chain}-vm{vm}"), chain.to_be_bytes());
            let mac = |nic: u8| format!("\"02:00:{high:02x}:{low:02x}:{vm:02x}:{nic:02x}\"");
            if layout == Layout::Vf || layout == Layout::Mixed && (vm == 1 || vm == length) {
                vfs.push(format!("{{ mac = {}, driver = \"vfio-pci\" }}, # {name}", mac(0)));
            }
            if layout == Layout::Switch || layout == Layout::Mixed && length > 1 {
                ports += &format!(
                    "\n[port.{name}]\nkind = \"vhost-user\"\nswitch = \"br0\"\n\
                     socket = \"{name}.sock\"\nmacs = [{}]\n",
                    mac(1)
                );
            }
        }
    }
    let switch = if ports.is_empty() { "" } else { "\n[switch.br0]\n" };
    let list = vfs.join("\n  ");
    (format!("version = 1\n\n[sriov.{pf}]\nvfs = [\n  {list}\n]\n{switch}{ports}"), vfs.len())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::examples;
    use engine::topology::rules;

    #[test]
    fn each_layout_is_a_valid_topology_with_the_vfs_and_ports_that_it_needs() {
        for (layout, vfs, ports) in
            [(Layout::Vf, 5, 0), (Layout::Switch, 1, 6), (Layout::Mixed, 3, 4)]
        {
            let (toml, counted) = topology(layout, "en\"p1.0", &[1, 4]);
            let read = examples::topology(&toml);
            assert_eq!(rules::check(&daemon::registry(), &read), Ok(()));
            let json = read.write();
            assert_eq!(json["sriov"]["en\"p1.0"]["vfs"].as_array().unwrap().len(), vfs);
            assert_eq!((counted, json["port"].as_object().map_or(0, |it| it.len())), (vfs, ports));
        }
    }
}
