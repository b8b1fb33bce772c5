//! Opening a bdev's files again, while the one resource that stands on it goes on without it.

use std::collections::BTreeSet;

use crate::topology::{Id, Problem, Resource};
use crate::{KeptSockets, Running, Session};

impl Session {
    /// Closes `base` and all that is under it, and starts those again. It does so only if they
    /// stand on paths and have no user but `user`, which `detach` then makes let go of `base`.
    pub fn reopen(
        &mut self,
        base: &Id,
        user: &Id,
        detach: impl FnOnce() -> Result<(), Problem>,
    ) -> Result<(), Problem> {
        let stack = self.declared().topology.with_bases(&BTreeSet::from([base.clone()]));
        self.lock(stack.iter().chain([user]).cloned())?;
        // The stack may have gained a user during the wait for its locks.
        let topology = self.declared().topology.clone();
        let users = topology.users();
        let can_reopen = |id: &Id| {
            let mut users = users.get(id).into_iter().flatten();
            let has_path = |it: &Resource| it.claim().is_some() || !it.bases().is_empty();
            users.all(|it| *it == user || stack.contains(it))
                && topology.resources.get(id).is_some_and(has_path)
        };
        if self.instance(base).is_some() && stack.iter().all(can_reopen) {
            detach()?;
            // What it could not flush is given up, since the user has done without it.
            self.end_or_detach(self.take(&stack), &topology, Running::stop)
                .into_iter()
                .for_each(|problem| tracing::info!("{problem}"));
            self.restart(&stack, &KeptSockets::new());
        }
        Ok(())
    }
}
