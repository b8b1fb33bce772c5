//! The rules among a tunnel's settings, and between tunnels.

use std::collections::HashMap;

use super::{Carrier, ESP_PORT, VxlanSpec};
use crate::section;
use engine::topology::{Problem, Topology};

impl VxlanSpec {
    pub(super) fn check_protection(&self) -> Result<(), Problem> {
        let refuse = |key, cause: &str, remedy: &str| Err(Problem::new(cause, remedy).under(key));
        if self.key_file.is_none() {
            let given = [
                self.cipher.map(|_| "cipher"),
                self.esn.map(|_| "esn"),
                self.esp_over.map(|_| "esp_over"),
                self.esp_port.map(|_| "esp_port"),
            ];
            return given.into_iter().flatten().try_for_each(|key| {
                refuse(key, "the tunnel has no keys, and would not be protected", "add key_file")
            });
        }
        let esp_port = self.esp_port.map_or(ESP_PORT, |port| port.0);
        match self.esp_over {
            _ if self.local().is_unspecified() => refuse(
                "local",
                "keys belong to addresses",
                "give this host's, as the key file has it",
            ),
            Some(Carrier::Ip) if self.esp_port.is_some() => {
                refuse("esp_port", "ESP in bare IP has no port", "remove this, or esp_over")
            }
            Some(Carrier::Udp) | None if esp_port == self.udp_port.0 => refuse(
                "esp_port",
                "ESP and VXLAN would have the same UDP port",
                "give each its own",
            ),
            _ => Ok(()),
        }
    }
}

pub(super) fn conflicts(topology: &Topology) -> Vec<Problem> {
    let mut owners = HashMap::new();
    let clash = |(id, own): (_, &VxlanSpec)| {
        let other =
            Some(*owners.entry((own.plain(), own.vni.0)).or_insert(id)).filter(|&it| it != id)?;
        let cause = format!("{other} has this VNI on {}", own.plain());
        Some(Problem::new(cause, "give each its own vni, or its own udp_port").under("vni").of(id))
    };
    let tunnels = topology.section(section::PORT).filter_map(|(id, it)| Some((id, it.spec()?)));
    tunnels.filter_map(clash).collect()
}
