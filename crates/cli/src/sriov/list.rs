//! `sriov list`, which reads the host and not the topology.

use control_api::text::list;
use engine::topology::{Name, Topology};
use resources::section;
use resources::sriov::SriovSpec;
use serde::Serialize;
use serde_json::json;
use sriov::{Error, Function, Holder, LinkState, Pf, Settings};
use vswitch::MacAddr;

use crate::tables::{or_dash, paragraphs, table};
use crate::{Failure, print};

#[derive(Serialize)]
struct Pci {
    address: String,
    driver: Option<String>,
    numa_node: Option<u32>,
    iommu_group: Option<u32>,
}

#[derive(Serialize)]
struct PfEntry {
    name: String,
    #[serde(flatten)]
    pci: Pci,
    pcie_generation: Option<u8>,
    pcie_lanes: Option<u8>,
    up: bool,
    /// The link's speed in Mbit/s, the unit of a VF's rates.
    line_rate: Option<u32>,
    max_vfs: usize,
    vfs: Vec<VfEntry>,
}

#[derive(Serialize)]
struct VfEntry {
    vf: usize,
    #[serde(flatten)]
    pci: Pci,
    interface: Option<String>,
    mac: Option<String>,
    vlan: Option<u16>,
    qos: u8,
    vlan_protocol: &'static str,
    spoof_check: bool,
    trust: bool,
    min_tx_rate: u32,
    max_tx_rate: u32,
    link_state: &'static str,
    user: Option<String>,
}

impl From<Function> for Pci {
    fn from(Function { address, driver, numa_node, iommu_group, .. }: Function) -> Self {
        Self { address, driver, numa_node, iommu_group }
    }
}

impl VfEntry {
    fn new(vf: usize, function: Function, settings: Settings, user: Option<String>) -> Self {
        Self {
            vf,
            interface: function.interface.clone(),
            pci: function.into(),
            mac: settings.mac.map(|mac| MacAddr::from(mac).to_string()),
            vlan: Some(settings.vlan).filter(|&id| id != 0),
            qos: settings.qos,
            vlan_protocol: if settings.service_tag { "802.1ad" } else { "802.1q" },
            spoof_check: settings.spoof_check,
            trust: settings.trust,
            min_tx_rate: settings.min_tx_rate,
            max_tx_rate: settings.max_tx_rate,
            link_state: match settings.link_state {
                LinkState::Up => "up",
                LinkState::Down => "down",
                _ => "auto",
            },
            user,
        }
    }

    fn settings(&self) -> Option<String> {
        let marks = [
            (self.vlan_protocol != "802.1q", self.vlan_protocol.to_owned()),
            (self.qos > 0, format!("qos {}", self.qos)),
            (self.spoof_check, "spoof check".into()),
            (self.trust, "trusted".into()),
            (self.min_tx_rate > 0, format!("min {} Mbit/s", self.min_tx_rate)),
            (self.max_tx_rate > 0, format!("max {} Mbit/s", self.max_tx_rate)),
            (self.link_state != "auto", format!("link {}", self.link_state)),
        ];
        let held = list(marks.into_iter().filter_map(|(holds, mark)| holds.then_some(mark)));
        Some(held).filter(|held| !held.is_empty())
    }
}

fn entry(pf: &Pf, topology: &Topology) -> Result<PfEntry, Error> {
    let id = Name::new(pf.name()).ok().map(|name| section::SRIOV.id(&name));
    let card = id.and_then(|id| topology.resources.get(&id)?.spec::<SriovSpec>());
    let vfs = pf.vfs()?.into_iter().zip(pf.holders()).enumerate().map(|(nth, (vf, holder))| {
        let claim = card.and_then(|card| card.claims.get(&nth));
        let user = match claim.filter(|_| holder.as_ref().is_none_or(Holder::is_interface)) {
            Some(claim) => Some(claim.port.to_string()),
            None => holder.map(|holder| holder.to_string()),
        };
        VfEntry::new(nth, vf.function, vf.settings, user)
    });
    let link = pf.pcie_link();
    Ok(PfEntry {
        name: pf.name().into(),
        pci: pf.function().into(),
        pcie_generation: link.map(|link| link.generation),
        pcie_lanes: link.map(|link| link.lanes),
        up: pf.is_up(),
        line_rate: pf.line_rate(),
        max_vfs: pf.max_vfs(),
        vfs: vfs.collect(),
    })
}

pub(super) fn run(only: Option<&str>, topology: &Topology, json: bool) -> Result<(), Failure> {
    let pfs = only.map_or_else(|| Ok(Pf::all()), |name| Pf::find(name).map(|pf| vec![pf]))?;
    let pfs = pfs.iter().map(|pf| entry(pf, topology)).collect::<Result<Vec<_>, _>>()?;
    print(&match json {
        true => format!("{:#}\n", json!(pfs)),
        false if pfs.is_empty() => "no interface of this host has SR-IOV\n".into(),
        false => paragraphs([pf_table(&pfs), vf_table(&pfs)]),
    })
}

fn pf_table(pfs: &[PfEntry]) -> String {
    let rows = pfs.iter().map(|pf| {
        let pcie = pf.pcie_generation.zip(pf.pcie_lanes);
        let no_link = if pf.up { "no carrier" } else { "down" };
        [
            pf.name.clone(),
            pf.pci.address.clone(),
            or_dash(pf.pci.driver.as_ref()),
            or_dash(pf.pci.numa_node),
            or_dash(pf.pci.iommu_group),
            or_dash(pcie.map(|(generation, lanes)| format!("gen{generation} x{lanes}"))),
            pf.line_rate.map_or(no_link.into(), |rate| format!("{rate} Mbit/s")),
            format!("{} of {}", pf.vfs.len(), pf.max_vfs),
        ]
    });
    table(["PF", "ADDRESS", "DRIVER", "NUMA", "IOMMU", "PCIE", "LINK", "VFS"], rows)
}

fn vf_table(pfs: &[PfEntry]) -> String {
    let rows = pfs.iter().flat_map(|pf| pf.vfs.iter().map(move |vf| (pf, vf))).map(|(pf, vf)| {
        [
            format!("{}/{}", pf.name, vf.vf),
            vf.pci.address.clone(),
            or_dash(vf.pci.driver.as_ref()),
            or_dash(vf.pci.numa_node),
            or_dash(vf.pci.iommu_group),
            or_dash(vf.interface.as_ref()),
            or_dash(vf.mac.as_ref()),
            or_dash(vf.vlan),
            or_dash(vf.settings()),
            or_dash(vf.user.as_ref()),
        ]
    });
    table(
        [
            "VF",
            "ADDRESS",
            "DRIVER",
            "NUMA",
            "IOMMU",
            "INTERFACE",
            "MAC",
            "VLAN",
            "SETTINGS",
            "USER",
        ],
        rows,
    )
}
