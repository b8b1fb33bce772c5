//! `status` and `stats` for people.

pub(crate) use control_api::tables::{Rows, or_dash, paragraphs, table};
use control_api::text::printable;
use control_api::{Health, Stats, Status};
use resources::device::Attachment;

pub(super) fn status(status: &Status) -> String {
    let cores = status.cores.iter().map(|core| {
        let io_uring = (core.io_uring_error.as_ref())
            .map_or_else(|| "yes".to_owned(), |why| format!("no: {why}"));
        [core.cpu.to_string(), status.poll.clone(), core.queues.to_string(), io_uring]
    });
    let head = [
        format!("vhost-target {}, pid {}\n", printable(&status.version), status.pid),
        table(["CORE", "POLL", "QUEUES", "IO_URING"], cores),
    ];
    let registry = daemon::registry();
    let sections = (registry.entries().iter())
        .map(|it| (it.status_table)(&Rows::of(&status.sections, it.section)));
    let troubles = troubles(status).iter().map(|line| printable(line) + "\n").collect();
    paragraphs(head.into_iter().chain(sections).chain([troubles]))
}

pub(crate) fn troubles(status: &Status) -> Vec<String> {
    let mut lines: Vec<_> = status.cores_error.iter().map(|why| format!("cores: {why}")).collect();
    for section in daemon::registry().sections() {
        let (key, rows) = (section.key(), Rows::of(&status.sections, section));
        for (name, Health { error, warnings, .. }) in rows.each() {
            lines.extend(error.iter().chain(&warnings).map(|why| format!("{key} {name}: {why}")));
        }
        for (name, device) in rows.each::<Attachment>() {
            lines.extend(
                device.troubles().map(|(part, why)| format!("{key} {name}, {part}: {why}")),
            );
        }
    }
    lines
}

pub(super) fn stats(stats: &Stats) -> String {
    let cores = stats.cores.iter().map(|core| {
        [core.cpu.to_string(), format!("{:.3}s", core.busy_seconds), core.sleeps.to_string()]
    });
    let registry = daemon::registry();
    let sections = (registry.entries().iter())
        .map(|it| (it.stats_table)(&Rows::of(&stats.sections, it.section)));
    paragraphs([table(["CORE", "BUSY", "SLEEPS"], cores)].into_iter().chain(sections))
}
