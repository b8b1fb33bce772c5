//! The tables of `status`.

use control_api::status::{
    Attachment, BdevKindStatus, BdevStatus, BlkStatus, Details, ExportStatus, LimitStatus,
    MetricsStatus, PoolStatus, PoolUsage, ScsiStatus,
};
use control_api::text::printable;
use control_api::{Status, Table};
use engine::topology::size::Size;
use serde_json::Value as Json;

use super::{list_or_dash, marks, network, or_dash, paragraphs, state, table};

/// In the order of their sections.
const TABLES: [fn(&Status) -> String; 12] = [
    bdevs,
    pools,
    limits,
    blks,
    controllers,
    luns,
    exports,
    network::cards,
    network::switches,
    network::ports,
    endpoints,
    others,
];

pub(crate) fn status(status: &Status) -> String {
    let cores = status.cores.iter().map(|core| {
        let io_uring = (core.io_uring_error.as_ref())
            .map_or_else(|| "yes".to_owned(), |why| format!("no: {why}"));
        [core.cpu.to_string(), status.poll.clone(), core.queues.to_string(), io_uring]
    });
    let head = [
        format!("vhost-target {}, pid {}\n", printable(&status.version), status.pid),
        table(["CORE", "POLL", "QUEUES", "IO_URING"], cores),
    ];
    let warnings = warnings(status).iter().map(|line| printable(line) + "\n").collect();
    paragraphs(head.into_iter().chain(TABLES.map(|table| table(status))).chain([warnings]))
}

/// A line for each error and warning, which starts with what it concerns.
pub(crate) fn warnings(status: &Status) -> Vec<String> {
    let mut lines: Vec<_> = status.cores_error.iter().map(|why| format!("cores: {why}")).collect();
    lines.extend(status.unapplied.iter().flat_map(|why| why.lines()).map(str::to_owned));
    for (section, name, entry) in status.resources.iter() {
        let own = entry.health.error.iter().chain(&entry.health.warnings);
        lines.extend(own.map(|why| format!("{section} {name}: {why}")));
        let Some(Attachment { last_error, queues, .. }) = entry.details.attachment() else {
            continue;
        };
        lines.extend(last_error.iter().map(|why| format!("{section} {name}, last error: {why}")));
        lines.extend(queues.iter().filter_map(|queue| {
            Some(format!("{section} {name}, queue {}: {}", queue.index, queue.error.as_ref()?))
        }));
    }
    lines
}

fn bdevs(status: &Status) -> String {
    let rows = status.each::<BdevStatus>().map(|(name, health, bdev)| {
        let condition = match &bdev.kind {
            BdevKindStatus::Nbd(nbd) => Some(nbd.health.as_str()),
            BdevKindStatus::Pmem(pmem) => pmem.persistence.as_deref(),
            BdevKindStatus::Raid(raid) => raid.health.as_deref(),
            BdevKindStatus::Rbd(rbd) => rbd.health.as_deref(),
            BdevKindStatus::Custom(custom) => custom.members.get("health").and_then(Json::as_str),
            _ => None,
        };
        let marks =
            [(bdev.read_only, "read-only"), (condition.is_some(), condition.unwrap_or_default())];
        [
            name.to_owned(),
            or_dash(health.kind.as_ref()),
            or_dash(bdev.size.map(Size)),
            or_dash(bdev.block_size),
            state(health, "running", &marks),
            or_dash(bdev.source.as_ref()),
        ]
    });
    table(["BDEV", "KIND", "SIZE", "BLOCK", "STATE", "SOURCE"], rows)
}

fn pools(status: &Status) -> String {
    let rows = status.each::<PoolStatus>().map(|(name, health, pool)| {
        let usage = pool.usage.as_ref();
        let size = |of: fn(&PoolUsage) -> u64| or_dash(usage.map(|it| Size(of(it)).rounded()));
        let marks = [
            (usage.is_some_and(|usage| usage.low), "low"),
            (usage.is_some_and(|usage| usage.holding_writes), "holding writes"),
        ];
        [
            name.to_owned(),
            size(|usage| usage.size),
            size(|usage| usage.used),
            size(|usage| usage.free),
            or_dash(usage.map(|usage| format!("{}%", usage.percent))),
            or_dash(usage.map(|usage| usage.volumes)),
            state(health, "running", &marks),
            pool.base.clone(),
        ]
    });
    table(["POOL", "SIZE", "USED", "FREE", "FULL", "VOLUMES", "STATE", "BASE"], rows)
}

/// Such as `iops=100, bps=1MiB`.
fn key_values(members: &Table) -> String {
    list_or_dash(members.iter().map(|(key, value)| match value {
        Json::String(text) => format!("{key}={text}"),
        _ => format!("{key}={value}"),
    }))
}

fn limits(status: &Status) -> String {
    let groups = status.each::<LimitStatus>();
    table(["LIMIT", "RATES"], groups.map(|(name, _, it)| [name.to_owned(), key_values(&it.rates)]))
}

/// The word for a vhost-user device that runs.
pub(crate) fn connection(attachment: &Attachment) -> &'static str {
    if attachment.connected { "connected" } else { "waiting" }
}

/// Such as "2 packed".
pub(super) fn queues(Attachment { queues, .. }: &Attachment) -> String {
    let layout = queues.first().map(|queue| if queue.packed { "packed" } else { "split" });
    or_dash(layout.map(|layout| format!("{} {layout}", queues.len())))
}

fn blks(status: &Status) -> String {
    let rows = status.each::<BlkStatus>().map(|(name, health, blk)| {
        let (marks, device) =
            ([(blk.read_only, "read-only"), (!blk.limit.is_empty(), "limited")], &blk.attachment);
        let state = state(health, connection(device), &marks);
        [name.to_owned(), blk.bdev.clone(), state, queues(device), device.socket.clone()]
    });
    table(["BLK", "BDEV", "STATE", "QUEUES", "SOCKET"], rows)
}

fn controllers(status: &Status) -> String {
    let rows = status.each::<ScsiStatus>().map(|(name, health, scsi)| {
        let (luns, device) = (scsi.luns.len().to_string(), &scsi.attachment);
        let state = state(health, connection(device), &[]);
        [name.to_owned(), luns, state, queues(device), device.socket.clone()]
    });
    table(["SCSI", "LUNS", "STATE", "QUEUES", "SOCKET"], rows)
}

fn luns(status: &Status) -> String {
    let rows = status.each::<ScsiStatus>().flat_map(|(name, _, scsi)| {
        scsi.luns.iter().map(move |lun| {
            let state = marks(&[
                (true, if lun.present { "present" } else { "absent" }),
                (lun.read_only, "read-only"),
                (!lun.limit.is_empty(), "limited"),
            ]);
            let name = format!("{name} {}:{}", lun.target, lun.lun);
            [name, lun.bdev.clone(), state, lun.serial.clone(), lun.wwn.clone()]
        })
    });
    table(["LUN", "BDEV", "STATE", "SERIAL", "WWN"], rows)
}

fn exports(status: &Status) -> String {
    let rows = status.each::<ExportStatus>().map(|(name, health, it)| {
        let marks =
            [(it.read_only, "read-only"), (it.tls, "TLS"), (!it.limit.is_empty(), "limited")];
        let state = state(health, "listening", &marks);
        [name.to_owned(), it.source.clone(), state, it.connections.to_string(), it.address.clone()]
    });
    table(["EXPORT", "SOURCE", "STATE", "CLIENTS", "ADDRESS"], rows)
}

fn endpoints(status: &Status) -> String {
    let rows = status.each::<MetricsStatus>().map(|(name, health, endpoint)| {
        [name.to_owned(), state(health, "running", &[]), or_dash(endpoint.url.as_ref())]
    });
    table(["METRICS", "STATE", "URL"], rows)
}

/// The resources that have no table of their own.
fn others(status: &Status) -> String {
    let rows = status.resources.iter().filter_map(|(section, name, entry)| {
        let Details::Custom(custom) = &entry.details else { return None };
        let (kind, state) = (entry.health.kind.as_ref(), state(&entry.health, "running", &[]));
        Some([format!("{section} {name}"), or_dash(kind), state, key_values(&custom.members)])
    });
    table(["OTHER", "KIND", "STATE", "DETAILS"], rows)
}
