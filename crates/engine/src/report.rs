//! `status` and `stats`. Neither waits for a change or for storage.

use std::collections::BTreeMap;

use control_api::BySection;
use control_api::status::{Details, ResourceStatus};
use control_api::{CoreStats, CoreStatus, Health, State, Stats, Status};

use crate::topology::{Id, Problem, Resource};
use crate::{Declared, Engine};

impl Engine {
    /// The state of the cores and of every declared resource.
    pub fn status(&self) -> Status {
        let cores = self.cores.status().into_iter().map(|core| CoreStatus {
            cpu: core.cpu,
            queues: core.queues,
            io_uring: core.io_uring.is_ok(),
            io_uring_error: core.io_uring.err(),
        });
        let (declared, cores_error) = (self.declared(), self.inventory().cores_failure.clone());
        let mut lost_sockets = self.lost_sockets();
        let entries = declared.topology.resources.iter().map(|(id, resource)| {
            let (health, details) = (
                self.health(&declared, id, resource, lost_sockets.remove(id)),
                self.details(id, resource),
            );
            (id.clone(), ResourceStatus { health, details })
        });
        Status {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: std::process::id(),
            poll: declared.topology.settings.poll().word().to_owned(),
            cores: cores.collect(),
            cores_error,
            unapplied: self.unapplied(),
            jobs: self.jobs.list().into_iter().filter(|job| !job.state.has_ended()).collect(),
            resources: BySection::new(self.registry().sections(), entries),
        }
    }

    /// The counters of the cores and of the running resources.
    pub fn stats(&self) -> Stats {
        let cores = self.cores.status().into_iter().map(|core| CoreStats {
            cpu: core.cpu,
            busy_seconds: core.busy.as_secs_f64(),
            sleeps: core.sleeps,
        });
        let running = self.instances().into_iter();
        let entries = running.filter_map(|(id, own)| Some((id, own.running.stats()?)));
        Stats {
            cores: cores.collect(),
            resources: BySection::new(self.registry().sections(), entries),
        }
    }

    /// Why no VMM can connect to a running device, for each where that is so.
    fn lost_sockets(&self) -> BTreeMap<Id, String> {
        let mut by_filesystem = BTreeMap::<_, Vec<_>>::new();
        for (id, instance) in &self.inventory().running {
            if let Some((socket, filesystem)) = instance.socket.as_ref().zip(instance.filesystem())
            {
                by_filesystem
                    .entry(filesystem)
                    .or_default()
                    .push((id.clone(), socket.file().clone()));
            }
        }
        let answers = by_filesystem.into_iter().filter_map(|(filesystem, sockets)| {
            let losses = sockets.into_iter().filter_map(|(id, file)| Some((id, file.loss()?)));
            self.probe().ask(filesystem, move || losses.collect::<Vec<_>>())
        });
        answers.flatten().collect()
    }

    fn health(
        &self,
        declared: &Declared,
        id: &Id,
        resource: &Resource,
        loss: Option<String>,
    ) -> Health {
        let is_starting = self.supervisor.is_starting(id);
        let inventory = self.inventory();
        let (instance, failure) =
            (inventory.running.get(id).cloned(), inventory.failures.get(id).cloned());
        drop(inventory);
        let (state, error) = match (&instance, failure) {
            (Some(_), _) => {
                let remedy =
                    format!("bind it again with `set {} NAME` or `apply`", id.section.key());
                (State::Running, loss.map(|loss| Problem::new(loss, remedy).message))
            }
            (None, Some(reason)) => (State::Failed, Some(reason)),
            (None, None) if is_starting => (
                State::Starting,
                self.supervisor.delay(&declared.topology, id).map(|it| it.message),
            ),
            (None, None) => (State::Changing, None),
        };
        let mut warnings = instance.as_ref().map(|it| it.running.warnings()).unwrap_or_default();
        let filesystem = instance.and_then(|instance| instance.filesystem());
        if filesystem.is_some_and(|it| self.probe().is_overdue(it)) {
            warnings
                .push(Problem::new("its filesystem does not answer", "check that mount").message);
        }
        let (kind, demo) = (resource.kind().map(str::to_owned), declared.demo.contains(id));
        Health { kind, state, error, warnings, demo }
    }

    /// The members of `status` that the kind and the section of `resource` add.
    pub fn details(&self, id: &Id, resource: &Resource) -> Details {
        let cx = self.context(id, resource);
        let own = resource.status(&cx);
        match self.registry().entry(id.section) {
            Ok(kinds) => (kinds.complete_status)(resource, &cx, own),
            Err(_) => own,
        }
    }
}
