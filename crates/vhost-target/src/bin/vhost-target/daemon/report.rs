//! What the daemon tells its clients. These types are the JSON of `--json` and of the RPC results.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, json};

use super::live::Live;
use crate::text::list;
use crate::topology::plan::{Action, Plan};
use crate::topology::spec::Table;
use crate::topology::{Id, Problem, Resource, Section};

/// What a change did, or in a dry run would do.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Outcome {
    pub(crate) changes: Vec<Change>,
    pub(crate) warnings: Vec<Problem>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Change {
    action: Action,
    /// Such as `blk.vm1`, or `daemon` for the top-level keys.
    resource: String,
    keys: Vec<String>,
}

impl Change {
    pub(crate) fn new(action: Action, resource: impl Display, keys: &[String]) -> Self {
        Self { action, resource: resource.to_string(), keys: keys.to_vec() }
    }

    pub(super) fn of(plan: &Plan) -> Vec<Self> {
        let settings = (!plan.settings.is_empty())
            .then(|| Self::new(Action::Update, super::api::DAEMON, &plan.settings));
        let steps = plan.steps.iter().map(|step| Self::new(step.action, &step.id, &step.keys));
        settings.into_iter().chain(steps).collect()
    }
}

impl Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", format!("{:?}", self.action).to_lowercase(), self.resource)?;
        if self.keys.is_empty() { Ok(()) } else { write!(f, " ({})", list(&self.keys)) }
    }
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Status {
    pub(crate) version: String,
    pub(crate) pid: u32,
    pub(crate) poll: String,
    pub(crate) cores: Vec<CoreStatus>,
    pub(crate) cores_error: Option<String>,
    /// For each section, its resources by name: a [`Health`], and what their kinds add to it.
    #[serde(flatten)]
    pub(crate) sections: Json,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct CoreStatus {
    pub(crate) cpu: usize,
    pub(crate) queues: usize,
    pub(crate) io_uring: bool,
    pub(crate) io_uring_error: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    Running,
    /// Being drained or replaced.
    Changing,
    Failed,
}

/// What is reported of every kind of resource.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Health {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) kind: Option<String>,
    pub(crate) state: State,
    /// Why it has failed, or why it runs and cannot be reached.
    pub(crate) error: Option<String>,
    pub(crate) warnings: Vec<String>,
    pub(crate) demo: bool,
}

impl Health {
    fn of(live: &Live, id: &Id, resource: &Resource) -> Self {
        let (instance, inventory) = (live.instance(id), live.lock());
        let (failure, demo) =
            (inventory.failures.get(id).cloned(), inventory.declared.demo.contains(id));
        drop(inventory);
        let (state, error) = match (&instance, failure) {
            (Some(instance), _) => {
                let remedy =
                    format!("bind it again with `set {} NAME` or `apply`", id.section.key());
                let loss = instance.socket.as_ref().and_then(|socket| socket.loss());
                (State::Running, loss.map(|loss| Problem::new(loss, remedy).message))
            }
            (None, Some(reason)) => (State::Failed, Some(reason)),
            (None, None) => (State::Changing, None),
        };
        let warnings = instance.map(|instance| instance.running.warnings()).unwrap_or_default();
        Self { kind: resource.kind().map(str::to_owned), state, error, warnings, demo }
    }

    /// The state for people. `running` is the word for that, and `marks` that hold are added.
    pub(crate) fn describe(&self, running: &str, marks: &[(bool, &str)]) -> String {
        let word = match self.state {
            State::Running if self.error.is_some() => &format!("{running}, unreachable"),
            State::Running => running,
            State::Changing => "changing",
            State::Failed => "failed",
        };
        let all = [&[(true, word)], marks, &[(self.demo, "demo")]].concat();
        list(all.into_iter().filter_map(|(holds, mark)| holds.then_some(mark)))
    }
}

/// An object for each section, even an empty one, that holds the `entries` by name.
fn by_section(entries: impl Iterator<Item = (Id, Json)>) -> Json {
    let mut sections = Json::from_iter(Section::keys().into_iter().map(|key| (key, json!({}))));
    for (id, entry) in entries {
        sections[id.section.key()][id.name.as_str()] = entry;
    }
    sections
}

impl Status {
    pub(super) fn of(live: &Live) -> Self {
        let cores = live.cores.status().into_iter().map(|core| CoreStatus {
            cpu: core.cpu,
            queues: core.queues,
            io_uring: core.io_uring.is_ok(),
            io_uring_error: core.io_uring.err(),
        });
        let inventory = live.lock();
        let (topology, cores_error) =
            (inventory.declared.topology.clone(), inventory.cores_failure.clone());
        drop(inventory);
        let entries = topology.resources.iter().map(|(id, resource)| {
            let cx = live.context(id, resource);
            let family = (id.section.family().status)(resource, &cx);
            let mut entry = Table::new();
            for part in [json!(Health::of(live, id, resource)), family, resource.status(&cx)] {
                if let Json::Object(members) = part {
                    entry.extend(members);
                }
            }
            (id.clone(), entry.into())
        });
        Self {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            pid: std::process::id(),
            poll: topology.settings.poll().word().to_owned(),
            cores: cores.collect(),
            cores_error,
            sections: by_section(entries),
        }
    }
}

/// Counters since each core or resource started.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Stats {
    pub(crate) cores: Vec<CoreStats>,
    /// For each section, those of its resources that count anything.
    #[serde(flatten)]
    pub(crate) sections: Json,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct CoreStats {
    pub(crate) cpu: usize,
    pub(crate) busy_seconds: f64,
    pub(crate) sleeps: u64,
}

impl Stats {
    pub(super) fn of(live: &Live) -> Self {
        let cores = live.cores.status().into_iter().map(|core| CoreStats {
            cpu: core.cpu,
            busy_seconds: core.busy.as_secs_f64(),
            sleeps: core.sleeps,
        });
        let running = live.lock().running.clone();
        let entries = running.into_iter().filter_map(|(id, own)| Some((id, own.running.stats()?)));
        Self { cores: cores.collect(), sections: by_section(entries) }
    }
}
