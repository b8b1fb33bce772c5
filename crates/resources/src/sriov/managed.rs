//! A physical function that the daemon manages. Stopping leaves its VFs exactly as they are.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use sriov::{Pf, Undo, VfConfig};
use vswitch::Task;

use super::{problem, repeat};
use crate::{Context, Running};
use engine::topology::Problem;

/// How often the daemon checks whether a VMM has closed a VF.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct ManagedPf {
    shared: Arc<Shared>,
    /// How many VFs the card should have, for reports, which must not wait for a change.
    count: AtomicUsize,
    undo: Option<Undo>,
    _watch: Task,
}

struct Shared {
    name: String,
    /// Held throughout a change.
    applied: Mutex<Vec<VfConfig>>,
}

impl Shared {
    /// Cleans up after each guest that has left since its VF was put in `open`.
    fn reclaim(&self, open: &mut BTreeSet<usize>) {
        let Some(applied) = self.applied.try_lock() else { return };
        let was_open = std::mem::take(open);
        let mut passed = applied.iter().enumerate().filter(|(_, vf)| vf.is_vfio()).peekable();
        let Some(pf) = passed.peek().and_then(|_| Pf::find(&self.name).ok()) else { return };
        for (nth, config) in passed {
            if pf.is_passed_through(nth) {
                open.insert(nth);
            } else if was_open.contains(&nth)
                && let Err(error) = pf.reclaim(nth, config)
            {
                tracing::warn!("VF {nth} of {:?} was released: {}", self.name, problem(error));
            }
        }
    }
}

impl ManagedPf {
    pub(super) fn start(
        cx: &Context,
        name: &str,
        before: &[VfConfig],
        wanted: Vec<VfConfig>,
    ) -> Result<Self, Problem> {
        let undo = Pf::find(name).and_then(|pf| pf.apply(before, &wanted)).map_err(problem)?;
        Self::watch(cx, name, wanted, Some(undo))
    }

    /// Goes on from a daemon that still runs, and whose ports still have their VFs. So not even
    /// what has been changed from outside is put back.
    pub(super) fn adopt(cx: &Context, name: &str, wanted: Vec<VfConfig>) -> Result<Self, Problem> {
        Self::watch(cx, name, wanted, None)
    }

    fn watch(
        cx: &Context,
        name: &str,
        wanted: Vec<VfConfig>,
        undo: Option<Undo>,
    ) -> Result<Self, Problem> {
        let count = wanted.len().into();
        let shared = Arc::new(Shared { name: name.into(), applied: wanted.into() });
        let (watched, mut open) = (shared.clone(), BTreeSet::new());
        let watch = repeat(cx, move || {
            watched.reclaim(&mut open);
            WATCH_INTERVAL
        });
        match watch {
            Ok(_watch) => Ok(Self { shared, count, undo, _watch }),
            Err(cause) => undo.map_or(Ok(()), Undo::run).map_err(problem).and(Err(cause)),
        }
    }

    pub(super) fn apply(&self, wanted: Vec<VfConfig>) -> Result<(), Problem> {
        let mut applied = self.shared.applied.lock();
        Pf::find(&self.shared.name).and_then(|pf| pf.apply(&applied, &wanted)).map_err(problem)?;
        self.count.store(wanted.len(), Relaxed);
        *applied = wanted;
        Ok(())
    }
}

impl Running for ManagedPf {
    fn warnings(&self) -> Vec<String> {
        let (name, count) = (&self.shared.name, self.count.load(Relaxed));
        let warning = match Pf::find(name) {
            Err(error) => error.to_string(),
            Ok(pf) if pf.vf_count() != count => {
                format!(
                    "the card has {} VFs, not {count}; fix that with `set sriov {name}`",
                    pf.vf_count()
                )
            }
            Ok(pf) if count > 0 && !pf.is_up() => {
                format!(
                    "the card is down, so its VFs may have no link; run `ip link set {name} up`"
                )
            }
            Ok(_) => return Vec::new(),
        };
        vec![warning]
    }

    fn undo(self: Box<Self>) -> Result<(), Problem> {
        drop(self._watch);
        self.undo.map_or(Ok(()), Undo::run).map_err(problem)
    }
}
