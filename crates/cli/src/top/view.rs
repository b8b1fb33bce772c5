//! What `top` shows of an interval.

use serde_json::Value as Json;

use super::interval::Interval;
use super::layout::{Line, Tone, bar, bytes, count, number, percent, table, text, time};
use crate::tables::{or_dash, troubles};
use control_api::text::list;
use daemon::metrics::disk::OPERATIONS;
use daemon::metrics::{Entry, items};

/// More would push the tables off the screen.
const MAX_TROUBLES: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    /// The busiest first.
    Load,
    Name,
}

/// A row, with how busy it is.
type Loaded<const N: usize> = (f64, (Tone, [String; N]));

impl Order {
    /// The reports are in the order of names already.
    fn sort<const N: usize>(self, mut rows: Vec<Loaded<N>>) -> Vec<(Tone, [String; N])> {
        if self == Self::Load {
            rows.sort_by(|a, b| b.0.total_cmp(&a.0));
        }
        rows.into_iter().map(|(_, row)| row).collect()
    }
}

/// The first is the title.
pub(super) fn lines(interval: &Interval, order: Order, width: usize) -> Vec<Line> {
    let status = &interval.now.status;
    let title = format!(
        "vhost-target {}, pid {}, {} polling; rates over {:.1} s",
        status.version, status.pid, status.poll, interval.seconds
    );
    let parts = [
        alerts(interval, width),
        cores(interval, width),
        disks(interval, order, width),
        ports(interval, order, width),
        pools(interval, width),
        arrays(interval, width),
        others(interval, order, width),
    ];
    let mut lines = vec![Line::new(Tone::Title, &title, width)];
    for part in parts.into_iter().filter(|part| !part.is_empty()) {
        lines.push(Line::new(Tone::Plain, "", width));
        lines.extend(part);
    }
    lines
}

fn tone(is_wrong: bool) -> Tone {
    if is_wrong { Tone::Alert } else { Tone::Plain }
}

fn word(json: &Json) -> String {
    or_dash(json.as_str())
}

/// One word for how a resource is.
fn state(Entry { members, .. }: Entry) -> String {
    match (members["up"].as_bool(), members["connected"].as_bool()) {
        _ if members["state"] != "running" => word(&members["state"]),
        _ if !members["error"].is_null() => "unreachable".into(),
        (Some(is_up), _) => if is_up { "up" } else { "down" }.into(),
        (_, Some(is_connected)) => if is_connected { "connected" } else { "waiting" }.into(),
        _ => "running".into(),
    }
}

fn is_troubled(entry: Entry) -> bool {
    !entry.members["error"].is_null() || items(&entry.members["warnings"]).next().is_some()
}

fn alerts(interval: &Interval, width: usize) -> Vec<Line> {
    let mut troubles = troubles(&interval.now.status);
    if troubles.len() > MAX_TROUBLES {
        let more = troubles.drain(MAX_TROUBLES - 1..).len();
        troubles.push(format!("and {more} more, which `vhost-target status` prints"));
    }
    troubles.iter().map(|trouble| Line::new(Tone::Alert, &format!("! {trouble}"), width)).collect()
}

fn cores(interval: &Interval, width: usize) -> Vec<Line> {
    let rows = interval.now.status.cores.iter().map(|core| {
        let (useful, sleeps) = interval.core(core.cpu);
        let (cpu, queues) = (core.cpu.to_string(), core.queues.to_string());
        (Tone::Plain, [cpu, percent(useful), bar(useful, 40), queues, count(sleeps)])
    });
    let columns = [
        text("CORE", 0),
        number("USEFUL", 0),
        text("", 2),
        number("QUEUES", 1),
        number("SLEEPS/s", 1),
    ];
    table(columns, &Vec::from_iter(rows), width)
}

fn disks(interval: &Interval, order: Order, width: usize) -> Vec<Line> {
    let mut rows = Vec::new();
    for entry in interval.now.states() {
        for (lun, disk) in interval.disks(entry) {
            let transfers = |fraction| time(disk.percentile(&["reads", "writes"], fraction));
            let cells = [
                lun.map_or_else(|| entry.name.to_owned(), |lun| format!("{} {lun}", entry.name)),
                count(disk.rate("reads")),
                count(disk.rate("writes")),
                bytes(disk.rate("bytes_read")),
                bytes(disk.rate("bytes_written")),
                transfers(0.5),
                transfers(0.99),
                transfers(0.999),
                count(disk.rate("flushes")),
                time(disk.percentile(&["flushes"], 0.99)),
                count(disk.rate("throttled")),
                count(disk.total("errors")),
                state(entry),
            ];
            let load = OPERATIONS.iter().map(|(counter, _)| disk.rate(counter)).sum();
            rows.push((load, (tone(is_troubled(entry) || disk.rate("errors") > 0.0), cells)));
        }
    }
    let columns = [
        text("DISK", 0),
        number("RD/s", 0),
        number("WR/s", 0),
        number("RD_B/s", 3),
        number("WR_B/s", 3),
        number("P50", 2),
        number("P99", 0),
        number("P99.9", 4),
        number("FLUSH/s", 6),
        number("FLUSH_P99", 6),
        number("THROTTLED/s", 5),
        number("ERRORS", 1),
        text("STATE", 1),
    ];
    table(columns, &order.sort(rows), width)
}

fn ports(interval: &Interval, order: Order, width: usize) -> Vec<Line> {
    let rows = interval.now.states().filter(|entry| entry.section == "port").map(|entry| {
        let port = interval.of(entry);
        let reasons = port.within("drops").moving().into_iter().map(|(reason, _)| reason);
        let cells = [
            entry.name.to_owned(),
            word(&entry.members["switch"]),
            word(&entry.members["kind"]),
            count(port.rate("frames_in")),
            count(port.rate("frames_out")),
            bytes(port.rate("bytes_in")),
            bytes(port.rate("bytes_out")),
            count(port.rate("dropped")),
            count(port.total("dropped")),
            list([state(entry)].into_iter().chain(reasons.map(str::to_owned))),
        ];
        (port.rate("frames_in") + port.rate("frames_out"), (tone(is_troubled(entry)), cells))
    });
    let columns = [
        text("PORT", 0),
        text("SWITCH", 3),
        text("KIND", 5),
        number("IN/s", 0),
        number("OUT/s", 0),
        number("IN_B/s", 2),
        number("OUT_B/s", 2),
        number("DROPS/s", 0),
        number("DROPPED", 4),
        text("STATE, DROPS", 1),
    ];
    table(columns, &order.sort(rows.collect()), width)
}

fn pools(interval: &Interval, width: usize) -> Vec<Line> {
    let rows = interval.now.states().filter(|entry| entry.section == "pool").map(|entry| {
        let pool = entry.members;
        let size = |key| or_dash(pool[key].as_f64().map(bytes));
        let full = pool["percent"].as_f64();
        let cells = [
            entry.name.to_owned(),
            size("size"),
            size("used"),
            size("free"),
            size("provisioned"),
            or_dash(pool["volumes"].as_u64()),
            or_dash(full.map(|full| format!("{full}%"))),
            bar(full.unwrap_or_default() / 100.0, 10),
            match (pool["holding_writes"] == true, pool["low"] == true) {
                (true, _) => "holding writes".into(),
                (_, true) => "low".into(),
                _ => state(entry),
            },
        ];
        (tone(is_troubled(entry)), cells)
    });
    let columns = [
        text("POOL", 0),
        number("SIZE", 0),
        number("USED", 1),
        number("FREE", 0),
        number("PROVISIONED", 4),
        number("VOLUMES", 3),
        number("FULL", 0),
        text("", 2),
        text("STATE", 0),
    ];
    table(columns, &Vec::from_iter(rows), width)
}

fn arrays(interval: &Interval, width: usize) -> Vec<Line> {
    let rows = interval.now.states().filter(|entry| entry.members["kind"] == "raid").map(|entry| {
        let (array, mut notes) = (&entry.members["raid"], Vec::new());
        notes.push(array["health"].as_str().map_or_else(|| state(entry), str::to_owned));
        let task = &array["progress"];
        if let Some((done, total)) = task["done_bytes"].as_f64().zip(task["total_bytes"].as_f64()) {
            notes.push(format!("{} {}", word(&task["task"]), percent(done / total.max(1.0))));
            notes.extend(task["seconds_left"].as_u64().map(|left| format!("{left} s left")));
        }
        let members = array["active"].as_u64().zip(array["slots"].as_u64());
        let cells = [
            entry.name.to_owned(),
            word(&array["level"]),
            or_dash(array["size"].as_f64().map(bytes)),
            or_dash(members.map(|(active, slots)| format!("{active}/{slots}"))),
            list(notes),
        ];
        (tone(is_troubled(entry)), cells)
    });
    let columns = [
        text("ARRAY", 0),
        text("LEVEL", 1),
        number("SIZE", 2),
        number("MEMBERS", 0),
        text("STATE", 0),
    ];
    table(columns, &Vec::from_iter(rows), width)
}

/// Whatever else counts anything.
fn others(interval: &Interval, order: Order, width: usize) -> Vec<Line> {
    let is_other = |entry: &Entry| {
        !["port", "scsi"].contains(&entry.section) && interval.disks(*entry).is_empty()
    };
    let rows = interval.now.counters().filter(is_other).map(|entry| {
        let rates = interval.of(entry).moving();
        let shown = list(rates.iter().map(|(counter, rate)| format!("{counter} {}", count(*rate))));
        let cells = [
            format!("{} {}", entry.section, entry.name),
            or_dash(Some(shown).filter(|shown| !shown.is_empty())),
        ];
        (rates.first().map_or(0.0, |&(_, rate)| rate), (Tone::Plain, cells))
    });
    table([text("OTHER", 0), text("EACH SECOND", 0)], &order.sort(rows.collect()), width)
}
