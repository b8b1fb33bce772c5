//! A tunnel's periodic work, which may wait: it writes sequence numbers to the disk, follows the
//! paths' MTUs, and logs warnings.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::table::TunnelTable;
use super::{TunnelError, status};
use crate::{Maintenance, Port, Task};

const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Current {
    table: Mutex<Option<Arc<TunnelTable>>>,
    /// Held while the task uses a table, so that a replaced table's keys are released with it.
    in_use: Mutex<()>,
}

pub(super) struct TunnelTask {
    /// It comes first, so that the task has ended when the replay windows are last saved.
    task: Task,
    current: Arc<Current>,
}

impl TunnelTask {
    pub(super) fn start(port: &Port, pool: &Maintenance) -> Result<Self, TunnelError> {
        let name = port.switch.table().port(port.id).map(|own| own.name.to_string());
        let (name, current) = (name.unwrap_or_default(), Arc::new(Current::default()));
        let (own, mut due, mut logged) = (current.clone(), Instant::now() + INTERVAL, Vec::new());
        let task = pool.add(move || {
            let (_in_use, now) = (own.in_use.lock(), Instant::now());
            let (table, is_due) = (own.table.lock().clone(), now >= due);
            if is_due {
                due = now + INTERVAL;
            }
            if let Some(table) = table {
                table.outbound().for_each(|key| key.counter.top_up());
                if is_due {
                    check(&name, &table, &mut logged);
                }
            }
            Some(due.saturating_duration_since(Instant::now()))
        });
        Ok(Self { task: task.map_err(TunnelError::of("starting a thread"))?, current })
    }

    /// A waker that has the task reserve sequence numbers at once.
    pub(super) fn waker(&self) -> Waker {
        self.task.waker()
    }

    pub(super) fn table(&self) -> Option<Arc<TunnelTable>> {
        self.current.table.lock().clone()
    }

    pub(super) fn set_table(&self, table: Arc<TunnelTable>) {
        let _in_use = self.current.in_use.lock();
        let old = self.current.table.lock().replace(table);
        old.iter().for_each(|old| record_windows(old));
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        self.table.get_mut().iter().for_each(|table| record_windows(table));
    }
}

/// The work of each second. `logged` holds the warnings of the last call.
fn check(name: &str, table: &TunnelTable, logged: &mut Vec<String>) {
    table.follow_switch();
    table.peers.iter().for_each(|peer| peer.path.measure_if_used());
    record_windows(table);
    let warnings = status::warnings(table, table.time(Instant::now()));
    for warning in warnings.iter().filter(|warning| !logged.contains(*warning)) {
        tracing::warn!("port.{name}: {warning}");
    }
    *logged = warnings;
}

fn record_windows(table: &TunnelTable) {
    table.inbound().for_each(|key| key.guard.record());
}
