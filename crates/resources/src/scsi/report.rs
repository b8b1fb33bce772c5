//! A controller and its LUNs in `status` and `stats`.

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use crate::device::Attachment;
use crate::disk::DiskStats;
use control_api::Health;
use control_api::tables::{Rows, or_dash, paragraphs, table};
use control_api::text::list;

#[derive(Deserialize, Serialize)]
pub(super) struct ScsiStatus {
    pub(super) luns: Vec<LunStatus>,
    #[serde(flatten)]
    pub(super) attachment: Attachment,
}

#[derive(Deserialize, Serialize)]
pub(super) struct LunStatus {
    pub(super) target: u8,
    pub(super) lun: u16,
    pub(super) bdev: String,
    /// False while its bdev has failed.
    pub(super) present: bool,
    pub(super) serial: String,
    pub(super) wwn: String,
    pub(super) read_only: bool,
    pub(super) limit: Json,
}

#[derive(Deserialize, Serialize)]
pub(super) struct ScsiStats {
    pub(super) luns: Vec<LunStats>,
    pub(super) ring_errors: u64,
}

#[derive(Deserialize, Serialize)]
pub(super) struct LunStats {
    pub(super) target: u8,
    pub(super) lun: u16,
    pub(super) bdev: String,
    #[serde(flatten)]
    pub(super) disk: DiskStats,
}

fn label(controller: &str, target: u8, lun: u16) -> String {
    format!("{controller} {target}:{lun}")
}

pub(super) fn status_table(rows: &Rows) -> String {
    let controllers = rows.with_health().map(|(name, health, scsi): (_, Health, ScsiStatus)| {
        let (luns, device) = (scsi.luns.len().to_string(), scsi.attachment);
        [name, luns, health.describe(device.state(), &[]), or_dash(device.queues()), device.socket]
    });
    let luns = rows.each::<ScsiStatus>().flat_map(|(name, scsi)| {
        scsi.luns.into_iter().map(move |lun| {
            let marks = [
                (true, if lun.present { "present" } else { "absent" }),
                (lun.read_only, "read-only"),
                (lun.limit != json!({}), "limited"),
            ];
            let state = list(marks.into_iter().filter_map(|(holds, mark)| holds.then_some(mark)));
            [label(&name, lun.target, lun.lun), lun.bdev, state, lun.serial, lun.wwn]
        })
    });
    paragraphs([
        table(["SCSI", "LUNS", "STATE", "QUEUES", "SOCKET"], controllers),
        table(["LUN", "BDEV", "STATE", "SERIAL", "WWN"], luns),
    ])
}

pub(super) fn stats_table(rows: &Rows) -> String {
    let disks = rows.each::<ScsiStats>().flat_map(|(name, scsi)| {
        scsi.luns.into_iter().map(move |lun| (label(&name, lun.target, lun.lun), lun.disk))
    });
    DiskStats::tables("LUN", &disks.collect::<Vec<_>>())
}
