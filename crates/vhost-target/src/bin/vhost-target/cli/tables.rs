//! `status` and `stats` for people.

use unicode_width::UnicodeWidthStr;

use crate::daemon::report::{BlkStatus, Health, State, Stats, Status};
use crate::text::printable;
use crate::topology::size::Size;

/// Columns two spaces apart, or nothing if there are no rows.
fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut rows: Vec<_> = rows.map(|row| row.map(printable)).collect();
    if rows.is_empty() {
        return String::new();
    }
    rows.insert(0, header.map(str::to_owned));
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].width()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths);
        let line: String =
            cells.map(|(cell, w)| cell.clone() + &" ".repeat(w + 2 - cell.width())).collect();
        format!("{}\n", line.trim_end())
    };
    rows.iter().map(line).collect()
}

fn paragraphs(parts: impl IntoIterator<Item = String>) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

/// `running` is the word for a resource that is.
fn state(health: &Health, running: &str, read_only: bool) -> String {
    let word = match health.state {
        State::Running if health.error.is_some() => &format!("{running}, unreachable"),
        State::Running => running,
        State::Changing => "changing",
        State::Failed => "failed",
    };
    let marks = [(true, word), (read_only, "read-only"), (health.demo, "demo")];
    marks.into_iter().filter_map(|(on, mark)| on.then_some(mark)).collect::<Vec<_>>().join(", ")
}

fn queues(blk: &BlkStatus) -> String {
    let layout = |packed| if packed { "packed" } else { "split" };
    or_dash(
        blk.queues.first().map(|first| format!("{} {}", blk.queues.len(), layout(first.packed))),
    )
}

pub(super) fn status(status: &Status) -> String {
    let cores = status.cores.iter().map(|core| {
        let io_uring = (core.io_uring_error.as_ref())
            .map_or_else(|| "yes".to_owned(), |why| format!("no: {why}"));
        [core.cpu.to_string(), status.poll.clone(), core.queues.to_string(), io_uring]
    });
    let bdevs = status.bdev.iter().map(|(name, bdev)| {
        [
            name.clone(),
            bdev.kind.clone(),
            or_dash(bdev.size.map(Size)),
            or_dash(bdev.block_size),
            state(&bdev.health, "running", bdev.read_only),
            or_dash(bdev.source.as_ref()),
        ]
    });
    let devices = status.blk.iter().map(|(name, blk)| {
        let running = if blk.connected { "connected" } else { "waiting" };
        let state = state(&blk.health, running, blk.read_only);
        [name.clone(), blk.bdev.clone(), state, queues(blk), blk.socket.display().to_string()]
    });
    paragraphs([
        format!("vhost-target {}, pid {}\n", printable(&status.version), status.pid),
        table(["CORE", "POLL", "QUEUES", "IO_URING"], cores),
        table(["BDEV", "KIND", "SIZE", "BLOCK", "STATE", "SOURCE"], bdevs),
        table(["BLK", "BDEV", "STATE", "QUEUES", "SOCKET"], devices),
        troubles(status).iter().map(|line| printable(line) + "\n").collect(),
    ])
}

fn troubles(status: &Status) -> Vec<String> {
    let mut lines: Vec<_> = status.cores_error.iter().map(|why| format!("cores: {why}")).collect();
    for (name, bdev) in &status.bdev {
        lines.extend(bdev.health.error.iter().map(|why| format!("bdev {name}: {why}")));
    }
    for (name, blk) in &status.blk {
        lines.extend(blk.health.error.iter().map(|why| format!("blk {name}: {why}")));
        lines.extend(blk.last_error.iter().map(|why| format!("blk {name}, last error: {why}")));
        for queue in &blk.queues {
            let index = queue.index;
            lines.extend(queue.error.iter().map(|why| format!("blk {name}, queue {index}: {why}")));
        }
    }
    lines
}

pub(super) fn stats(stats: &Stats) -> String {
    let cores = stats.cores.iter().map(|core| {
        [core.cpu.to_string(), format!("{:.3}s", core.busy_seconds), core.sleeps.to_string()]
    });
    let mebibytes = |bytes: u64| format!("{:.1}MiB", bytes as f64 / f64::from(1 << 20));
    let devices = stats.blk.iter().map(|(name, blk)| {
        [
            name.clone(),
            blk.reads.to_string(),
            mebibytes(blk.bytes_read),
            blk.writes.to_string(),
            mebibytes(blk.bytes_written),
            blk.flushes.to_string(),
            blk.discards.to_string(),
            blk.write_zeroes.to_string(),
            (blk.errors + blk.ring_errors).to_string(),
        ]
    });
    let header =
        ["BLK", "READS", "READ", "WRITES", "WRITTEN", "FLUSHES", "DISCARDS", "ZEROES", "ERRORS"];
    paragraphs([table(["CORE", "BUSY", "SLEEPS"], cores), table(header, devices)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_whatever_the_cells_hold() {
        let rows = [["磁盘", "1"], ["a\n", "2"]].map(|row| row.map(str::to_owned));
        assert_eq!(table(["A", "B"], rows.into_iter()), "A     B\n磁盘  1\na\\n   2\n");
    }
}
