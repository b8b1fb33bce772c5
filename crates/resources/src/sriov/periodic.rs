//! Work that is repeated for cards and their VFs, since the kernel sends no event about it.

use std::time::Duration;

use engine::topology::Problem;
use vswitch::{Maintenance, Task};

use crate::Context;

/// A card's driver can take seconds to answer, which then delays no other card's work.
const MAX_THREADS: usize = 4;

struct Threads(Maintenance);

impl Default for Threads {
    fn default() -> Self {
        Self(Maintenance::new("sriov", MAX_THREADS))
    }
}

/// Calls `work` at once, and again after each pause that it returns, until the task is dropped.
pub(crate) fn repeat(
    cx: &Context,
    mut work: impl FnMut() -> Duration + Send + 'static,
) -> Result<Task, Problem> {
    cx.engine.shared::<Threads>().0.add(move || Some(work())).map_err(|error| {
        let cause = format!("cannot start a thread: {error}");
        Problem { may_pass: true, ..Problem::new(cause, "raise the limit on tasks") }
    })
}
