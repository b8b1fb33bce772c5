//! What `top` shows of an interval.

use control_api::stats::{Counters, DiskStats, PortStats};
use control_api::status::{BdevKindStatus, BdevStatus, Details, PoolStatus, PoolUsage};
use control_api::text::list;
use control_api::{Health, State};

use super::interval::{Interval, Operation};
use super::numbers::{bar, bytes, count, percent, time};
use crate::tables::layout::{Column, Line, Row, Style, lay_out, number, text};
use crate::tables::{connection, list_or_dash, or_dash, warnings};

/// More warnings than this would push the tables off the screen.
const MAX_WARNINGS: usize = 3;

const TRANSFERS: &[Operation] = &[|disk| &disk.latency.reads, |disk| &disk.latency.writes];
const FLUSHES: &[Operation] = &[|disk| &disk.latency.flushes];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    /// The busiest rows come first.
    Load,
    Name,
}

impl Order {
    /// Sorts rows that are in the order of names, and each come after their load.
    fn sort<const N: usize>(self, mut rows: Vec<(f64, Row<N>)>) -> Vec<Row<N>> {
        if self == Self::Load {
            rows.sort_by(|a, b| b.0.total_cmp(&a.0));
        }
        rows.into_iter().map(|(_, row)| row).collect()
    }
}

/// The lines of one view, of which the first is the title.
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
        jobs(interval, width),
        others(interval, order, width),
    ];
    let mut lines = vec![Line::new(Style::Title, &title, width)];
    for part in parts.into_iter().filter(|part| !part.is_empty()) {
        lines.push(Line::new(Style::Plain, "", width));
        lines.extend(part);
    }
    lines
}

fn table<const N: usize>(columns: [Column; N], rows: Vec<Row<N>>, width: usize) -> Vec<Line> {
    lay_out(columns, rows, 1, width)
}

fn style(health: &Health) -> Style {
    if health.error.is_some() || !health.warnings.is_empty() { Style::Alert } else { Style::Plain }
}

/// One word for a resource's state, which is `running` if nothing is wrong.
fn state<'a>(health: &Health, running: &'a str) -> &'a str {
    match health.state {
        State::Running if health.error.is_some() => "unreachable",
        State::Running => running,
        other => other.word(),
    }
}

fn alerts(interval: &Interval, width: usize) -> Vec<Line> {
    let mut warnings = warnings(&interval.now.status);
    if warnings.len() > MAX_WARNINGS {
        let more = warnings.drain(MAX_WARNINGS - 1..).len();
        warnings.push(format!("and {more} more, which `vhost-target status` prints"));
    }
    warnings.iter().map(|warning| Line::new(Style::Alert, &format!("! {warning}"), width)).collect()
}

fn cores(interval: &Interval, width: usize) -> Vec<Line> {
    let rows = interval.now.status.cores.iter().map(|core| {
        let change = interval.core(core.cpu);
        let (useful, sleeps) = (change.useful(), change.rate(|core| core.sleeps));
        let (cpu, queues) = (core.cpu.to_string(), core.queues.to_string());
        (Style::Plain, [cpu, percent(useful), bar(useful, 40), queues, count(sleeps)])
    });
    let columns = [
        text("CORE", 0),
        number("USEFUL", 0),
        text("", 2),
        number("QUEUES", 1),
        number("SLEEPS/s", 1),
    ];
    table(columns, rows.collect(), width)
}

fn disks(interval: &Interval, order: Order, width: usize) -> Vec<Line> {
    let mut rows = Vec::new();
    for (section, name, entry) in interval.now.status.resources.iter() {
        // A device's name is enough, but an export often has the name of the disk that it backs up.
        let (name_shown, running) = match entry.details.attachment() {
            Some(attachment) => (name.to_owned(), connection(attachment)),
            None => (format!("{section} {name}"), "listening"),
        };
        for (lun, disk) in interval.disks(section, name) {
            let cells = [
                lun.map_or_else(|| name_shown.clone(), |lun| format!("{name_shown} {lun}")),
                count(disk.rate(|it| it.reads)),
                count(disk.rate(|it| it.writes)),
                bytes(disk.rate(|it| it.bytes_read)),
                bytes(disk.rate(|it| it.bytes_written)),
                time(disk.percentile(TRANSFERS, 0.5)),
                time(disk.percentile(TRANSFERS, 0.99)),
                time(disk.percentile(TRANSFERS, 0.999)),
                count(disk.rate(|it| it.flushes)),
                time(disk.percentile(FLUSHES, 0.99)),
                count(disk.rate(|it| it.throttled)),
                count(disk.total(|it| it.errors)),
                state(&entry.health, running).to_owned(),
            ];
            let is_failing = disk.rate(|it| it.errors) > 0.0;
            let style = if is_failing { Style::Alert } else { style(&entry.health) };
            rows.push((disk.rate(DiskStats::requests), (style, cells)));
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
    table(columns, order.sort(rows), width)
}

fn ports(interval: &Interval, order: Order, width: usize) -> Vec<Line> {
    let rows = interval.now.status.resources.iter().filter_map(|(section, name, entry)| {
        let (health, Details::Port(status)) = (&entry.health, &entry.details) else { return None };
        let port = interval.of::<PortStats>(section, name);
        let drops =
            port.rates(|it| it.drops.0.iter().map(|(why, n)| (why.clone(), *n as f64)).collect());
        let state = state(health, if status.up { "up" } else { "down" });
        let (frames_in, frames_out) = (port.rate(|it| it.frames_in), port.rate(|it| it.frames_out));
        let cells = [
            name.to_owned(),
            or_dash(status.switch.as_ref()),
            or_dash(health.kind.as_ref()),
            count(frames_in),
            count(frames_out),
            bytes(port.rate(|it| it.bytes_in)),
            bytes(port.rate(|it| it.bytes_out)),
            count(port.rate(|it| it.dropped)),
            count(port.total(|it| it.dropped)),
            list([state].into_iter().chain(drops.iter().map(|(why, _)| why.as_str()))),
        ];
        Some((frames_in + frames_out, (style(health), cells)))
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
    table(columns, order.sort(rows.collect()), width)
}

fn pools(interval: &Interval, width: usize) -> Vec<Line> {
    let rows = interval.now.status.each::<PoolStatus>().map(|(name, health, pool)| {
        let usage = pool.usage.as_ref();
        let size = |of: fn(&PoolUsage) -> u64| or_dash(usage.map(|it| bytes(of(it) as f64)));
        let full = usage.map(|usage| usage.percent);
        let state = match usage {
            Some(usage) if usage.holding_writes => "holding writes",
            Some(usage) if usage.low => "low",
            _ => state(health, "running"),
        };
        let cells = [
            name.to_owned(),
            size(|usage| usage.size),
            size(|usage| usage.used),
            size(|usage| usage.free),
            size(|usage| usage.provisioned),
            or_dash(usage.map(|usage| usage.volumes)),
            or_dash(full.map(|full| format!("{full}%"))),
            bar(f64::from(full.unwrap_or_default()) / 100.0, 10),
            state.to_owned(),
        ];
        (style(health), cells)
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
    table(columns, rows.collect(), width)
}

fn arrays(interval: &Interval, width: usize) -> Vec<Line> {
    let rows = interval.now.status.each::<BdevStatus>().filter_map(|(name, health, bdev)| {
        let BdevKindStatus::Raid(raid) = &bdev.kind else { return None };
        let array = raid.raid.as_deref();
        let mut notes = vec![array.map_or(state(health, "running"), |it| &it.health).to_owned()];
        if let Some(task) = array.and_then(|array| array.progress.as_ref()) {
            let share = task.done_bytes as f64 / task.total_bytes.max(1) as f64;
            notes.push(format!("{} {}", task.task, percent(share)));
            notes.extend(task.seconds_left.map(|left| format!("{left} s left")));
        }
        let cells = [
            name.to_owned(),
            or_dash(array.map(|array| &array.level)),
            or_dash(array.map(|array| bytes(array.size as f64))),
            or_dash(array.map(|array| format!("{}/{}", array.active, array.slots))),
            list(notes),
        ];
        Some((style(health), cells))
    });
    let columns = [
        text("ARRAY", 0),
        text("LEVEL", 1),
        number("SIZE", 2),
        number("MEMBERS", 0),
        text("STATE", 0),
    ];
    table(columns, rows.collect(), width)
}

fn jobs(interval: &Interval, width: usize) -> Vec<Line> {
    let rows = interval.now.status.jobs.iter().map(|job| {
        (if job.reason.is_some() { Style::Alert } else { Style::Plain }, crate::job::cells(job))
    });
    let [job, kind, target, state, done, size, speed, left, note] = crate::job::HEADINGS;
    let columns = [
        text(job, 0),
        text(kind, 0),
        text(target, 0),
        text(state, 1),
        number(done, 0),
        number(size, 3),
        number(speed, 2),
        number(left, 0),
        text(note, 4),
    ];
    table(columns, rows.collect(), width)
}

/// The counters that have no column, while they grow. A resource that no other table shows always
/// has its row.
fn others(interval: &Interval, order: Order, width: usize) -> Vec<Line> {
    let rows = interval.now.stats.resources.iter().filter_map(|(section, name, counters)| {
        let rates = interval.other_rates(section, name);
        let shown = rates.iter().map(|(counter, rate)| format!("{counter} {}", count(*rate)));
        let cells = [format!("{section} {name}"), list_or_dash(shown)];
        let load = rates.first().map(|&(_, rate)| rate);
        let load = load.or(matches!(counters, Counters::Custom(_)).then_some(0.0))?;
        Some((load, (Style::Plain, cells)))
    });
    table([text("OTHER", 0), text("EACH SECOND", 0)], order.sort(rows.collect()), width)
}
