//! Passing running resources to the engine of another process, and taking them from one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::locks::Scope;
use crate::topology::{Id, Problem, Problems};
use crate::{Context, Engine, HandoverState, KeptSockets, Running, Session, StartOptions};

/// What each of some resources needs to start in another process.
pub type HandoverStates = BTreeMap<Id, HandoverState>;

impl Session {
    /// Keeps everything as it runs now, until this session ends. Fails if a resource is still being
    /// started, changed or stopped after `timeout`, since the next process would not know.
    ///
    /// A start that hangs is no obstacle if the resource stands on no other. It is then only opening
    /// its storage, nothing will use it here, and the next process tries it afresh.
    pub fn lock_for_handover(&mut self, timeout: Duration) -> Result<(), Problem> {
        // The first wait is short, since it also waits for the starts that are no obstacle.
        self.try_lock_for_handover(timeout / 10).or_else(|_| self.try_lock_for_handover(timeout))
    }

    fn try_lock_for_handover(&mut self, timeout: Duration) -> Result<(), Problem> {
        let busy = &self.lock_all(timeout)? | &self.unreleased();
        let (declared, stopping) = (self.declared(), self.detached.storage());
        let changing = self.locks.table().locked_by_others(self.owner);
        let is_harmless = |id: &Id| {
            let has_bases =
                declared.topology.resources.get(id).is_some_and(|it| !it.bases().is_empty());
            !(has_bases || self.is_running(id) || stopping.contains(id) || changing.contains(id))
        };
        let Some(id) = busy.iter().find(|id| !is_harmless(id)) else { return Ok(()) };
        let remedy = "check the storage under it, and try again";
        Err(Problem::new("its start, change or stop has not ended", remedy).of(id))
    }

    /// Makes a session that has `ids` locked, and may outlast this one, which has the whole engine.
    pub fn split_off(&self, ids: &BTreeSet<Id>) -> Self {
        let (session, exclusive) = (self.session(), ids.clone());
        let shared = &self.declared().topology.with_bases(ids) - ids;
        self.locks.table().grant(session.owner, Scope { exclusive, shared, settings: false }, None);
        session
    }
}

impl Engine {
    /// Calls [`Running::save`] on those of `ids` that run.
    pub fn save(&self, ids: &BTreeSet<Id>) -> Result<HandoverStates, Problem> {
        let running = ids.iter().filter_map(|id| Some((id, self.instance(id)?)));
        running
            .map(|(id, it)| Ok((id.clone(), it.running.save().map_err(|it| it.of(id))?)))
            .collect()
    }

    /// Makes a function that foresees whether a running resource could be started again once it has
    /// stopped. It holds for as long as nothing is changed.
    pub fn restart_check(&self) -> impl Fn(&Id) -> Result<(), Problem> + Send + Sync + use<> {
        let (engine, (declared, users)) = (self.share(), self.graph());
        move |id| {
            let resource = declared.topology.find(id)?;
            let options = StartOptions::to_restart(&declared.topology, &users, id);
            let mut cx = Context { options, ..engine.context(id, resource) };
            cx.instances.remove(id);
            resource.preflight(&cx.preflight(resource.bases())).map(drop).map_err(|it| it.of(id))
        }
    }

    /// Ends those of `ids` that run with [`Running::hand_over`], side by side and each after its
    /// users. The caller holds their locks.
    pub fn hand_over(&self, ids: &BTreeSet<Id>) -> (HandoverStates, Problems) {
        self.end_each(self.take(ids), &self.declared().topology, Running::hand_over)
    }

    /// Starts each of these resources with its state, unless it runs. The caller holds their locks.
    /// If any fails, this returns the lowest one's failure, and the others that have started run on.
    pub fn take_over(&self, mut states: HandoverStates, kept: &KeptSockets) -> Result<(), Problem> {
        let ids: BTreeSet<_> = states.keys().cloned().collect();
        self.inventory().handovers.append(&mut states);
        self.restart(&ids, kept);
        // A later start must not find descriptors that are out of date.
        let mut inventory = self.inventory();
        let unused: Vec<_> = ids.iter().filter_map(|id| inventory.handovers.remove(id)).collect();
        let absent = ids.into_iter().filter(|id| !inventory.is_running(id)).collect();
        drop(inventory);
        drop(unused);
        let absent = self.declared().topology.part(&absent);
        absent.bottom_up().first().map_or(Ok(()), |(id, _)| {
            let may_pass = self.supervisor.will_retry(id);
            Err(Problem { may_pass, ..self.why_not_running(id).of(id) })
        })
    }
}
