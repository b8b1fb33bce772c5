//! The result of `status`: what each resource is, and how it is doing.

mod bdev;
mod device;
mod network;
mod pool;
mod raid;

use serde::{Deserialize, Serialize};

pub use self::bdev::{
    BdevKindStatus, BdevStatus, CryptStatus, FileStatus, LvolStatus, NbdStatus, PmemStatus,
    RaidStatus, RbdStatus,
};
pub use self::device::{
    Attachment, BlkStatus, ExportQueueStatus, ExportStatus, LimitStatus, LunStatus, QueueStatus,
    ScsiStatus,
};
pub use self::network::{
    InterfaceStatus, PeerStatus, PortStatus, SriovStatus, SwitchStatus, TunnelStatus, VfAddress,
    VfStatus, VlanRange,
};
pub use self::pool::{PoolStatus, PoolUsage};
pub use self::raid::{ArrayStatus, MemberStatus, Mismatch, ScrubStatus, TaskProgress};
use crate::by_section::{Entry, section_reports};
use crate::measure::{Measure, Reading, Value, gauge};
use crate::{BySection, Custom, ReportOf, Table, measured};

/// The daemon, its cores and all its resources.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Status {
    /// The daemon's version.
    pub version: String,
    /// The daemon's process id.
    pub pid: u32,
    /// The value of the `poll` key.
    pub poll: String,
    /// The cores that serve queues.
    pub cores: Vec<CoreStatus>,
    /// Why the cores are not those that the topology asks for.
    pub cores_error: Option<String>,
    /// What the daemon could not apply of the file that it was run with, and why.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unapplied: Vec<String>,
    /// The jobs that have not ended.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub jobs: Vec<crate::job::JobInfo>,
    /// Every resource.
    #[serde(flatten)]
    pub resources: BySection<ResourceStatus>,
}

impl Status {
    /// The resources whose details are a `T`, in the order of their names.
    pub fn each<'a, T: ReportOf<Details> + 'a>(
        &'a self,
    ) -> impl Iterator<Item = (&'a str, &'a Health, &'a T)> {
        let all = self.resources.iter();
        all.filter_map(|(_, name, entry)| Some((name, &entry.health, T::of(&entry.details)?)))
    }
}

measured! {
    /// A thread that serves queues.
    #[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
    pub struct CoreStatus {
        /// The CPU that the core runs on.
        pub cpu: usize,
        /// Queues that the core serves.
        pub queues: usize => gauge("core_queues"),
        /// Whether the core has an io_uring.
        pub io_uring: bool => gauge("core_io_uring"),
        /// Why the core has no io_uring.
        pub io_uring_error: Option<String>,
    }
}

/// One resource in `status`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ResourceStatus {
    /// The members that every resource has.
    #[serde(flatten)]
    pub health: Health,
    /// The members that the resource's kind adds.
    #[serde(flatten)]
    pub details: Details,
}

impl Entry for ResourceStatus {
    fn read(section: &str, mut members: Table) -> serde_json::Result<Self> {
        let health = Health::deserialize(&members)?;
        // `kind` stays for now, since it chooses the type of a bdev's details.
        members.retain(|key, _| !["state", "error", "warnings", "demo"].contains(&key.as_str()));
        let mut details = Details::read_report(section, members);
        if let Details::Custom(custom) | Details::Port(PortStatus { custom, .. }) = &mut details {
            custom.members.shift_remove("kind");
        }
        Ok(Self { health, details })
    }
}

impl Measure for ResourceStatus {
    fn measure(&self, readings: &mut Vec<Reading>) {
        let Health { state, error, warnings, .. } = &self.health;
        let is_up = *state == State::Running && error.is_none();
        let up = gauge("resource_up").help("Whether the resource runs and can be reached.");
        let warned = gauge("resource_warnings").help("Warnings that status has for the resource.");
        readings.push(up.shared().reading("state", Value::Number(is_up.into())));
        readings.push(warned.shared().reading("warnings", Value::Number(warnings.len() as f64)));
        self.details.measure(readings);
    }
}

/// Where a resource is in its life.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// The resource has started.
    Running,
    /// The resource is being opened, or waits for a base that is.
    Starting,
    /// The resource is being drained or replaced.
    Changing,
    /// The resource could not start.
    Failed,
}

impl State {
    /// The state as JSON spells it.
    pub fn word(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Starting => "starting",
            Self::Changing => "changing",
            Self::Failed => "failed",
        }
    }
}

/// The members of `status` that every kind of resource has.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Health {
    /// The value of the `kind` key, in a section that has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// Where the resource is in its life.
    pub state: State,
    /// Why the resource has failed, or why it runs and cannot be reached.
    pub error: Option<String>,
    /// Problems that the operator should attend to.
    pub warnings: Vec<String>,
    /// Whether the resource belongs to the demo, and so is not saved.
    pub demo: bool,
}

section_reports! {
    /// The members that a resource's kind adds to its [`Health`].
    pub enum Details {
        "bdev" => Bdev(BdevStatus),
        "pool" => Pool(PoolStatus),
        "limit" => Limit(LimitStatus),
        "blk" => Blk(BlkStatus),
        "scsi" => Scsi(ScsiStatus),
        "export" => Export(ExportStatus),
        "sriov" => Sriov(SriovStatus),
        "switch" => Switch(SwitchStatus),
        "port" => Port(PortStatus),
        "metrics" => Metrics(MetricsStatus),
    }
}

/// No details.
impl Default for Details {
    fn default() -> Self {
        Custom::default().into()
    }
}

impl Details {
    /// The socket and VMM of a vhost-user device.
    pub fn attachment(&self) -> Option<&Attachment> {
        match self {
            Self::Blk(BlkStatus { attachment, .. }) | Self::Scsi(ScsiStatus { attachment, .. }) => {
                Some(attachment)
            }
            Self::Port(port) => port.attachment.as_ref(),
            _ => None,
        }
    }
}

/// An HTTP endpoint for Prometheus.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct MetricsStatus {
    /// Where the metrics are served, while the endpoint runs.
    pub url: Option<String>,
}

impl Measure for MetricsStatus {
    fn measure(&self, _: &mut Vec<Reading>) {}
}

#[cfg(test)]
mod tests {
    use serde_json::{Value as Json, json};

    use super::*;

    /// Reads one entry, and checks that it is written as it came.
    fn read(section: &str, kind: Option<&str>, own: Json) -> Details {
        let mut entry = Table::from_iter(kind.map(|kind| ("kind".to_owned(), kind.into())));
        let health = json!({ "state": "failed", "error": "why", "warnings": [], "demo": false });
        entry.extend([health, own].iter().flat_map(|it| it.as_object().unwrap().clone()));
        let read = ResourceStatus::read(section, entry.clone()).unwrap();
        assert_eq!(serde_json::to_string(&read).unwrap(), Json::from(entry).to_string());
        read.details
    }

    #[test]
    fn what_does_not_run_keeps_its_type() {
        let pool = read("pool", None, json!({ "base": "b" }));
        assert_eq!(pool, PoolStatus { base: "b".into(), usage: None }.into());
        let array = json!({
            "size": null, "block_size": null, "read_only": false, "source": null,
            "health": null, "raid": null,
        });
        let kind = BdevKindStatus::Raid(RaidStatus { health: None, raid: None });
        assert_eq!(read("bdev", Some("raid"), array), kind.into());
    }

    #[test]
    fn a_vf_that_is_wired_to_a_guest_has_an_interface_and_a_socket() {
        let port = json!({
            "switch": null, "up": false, "why_down": "why", "vlan": null, "trunk": [7, "10-19"],
            "locked": false, "isolated": false, "limit": {}, "mirror": [],
            "interface": "eth1", "driver": null, "interface_queues": 0, "why_not_af_xdp": null,
            "socket": "/s", "mode": "server", "connected": false, "features": 0, "queues": [],
            "last_error": null, "pf": "eth0", "vf": 2,
        });
        let Details::Port(port) = read("port", Some("vf"), port) else { panic!("no port") };
        assert_eq!(port.interface.unwrap().interface, "eth1");
        assert_eq!((port.attachment.unwrap().socket, port.vf.unwrap().vf), ("/s".into(), 2));
        assert_eq!((port.tunnel, port.custom), (None, Custom::default()));
    }

    #[test]
    fn an_unknown_kind_or_section_keeps_its_members() {
        let own = Custom::from(Table::from_iter([("uuid".to_owned(), 7.into())]));
        let bdev = json!({ "size": null, "block_size": null, "read_only": false, "source": null, "uuid": 7 });
        assert_eq!(read("bdev", Some("cache"), bdev), BdevKindStatus::Custom(own.clone()).into());
        assert_eq!(read("cache", None, json!({ "uuid": 7 })), own.into());
    }
}
