//! What the daemon tells its clients. These types are the JSON of `--json` and of the RPC results.

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::text::list;

#[derive(Debug, Deserialize, Serialize)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    pub poll: String,
    pub cores: Vec<CoreStatus>,
    pub cores_error: Option<String>,
    /// For each section, its resources by name: a [`Health`], and what their kinds add to it.
    #[serde(flatten)]
    pub sections: Json,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct CoreStatus {
    pub cpu: usize,
    pub queues: usize,
    pub io_uring: bool,
    pub io_uring_error: Option<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Running,
    /// Being opened, or waiting for a base that is.
    Starting,
    /// Being drained or replaced.
    Changing,
    Failed,
}

/// What is reported of every kind of resource.
#[derive(Debug, Deserialize, Serialize)]
pub struct Health {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    pub state: State,
    /// Why it has failed, or why it runs and cannot be reached.
    pub error: Option<String>,
    pub warnings: Vec<String>,
    pub demo: bool,
}

impl Health {
    /// The state for people. `running` is the word for that, and `marks` that hold are added.
    pub fn describe(&self, running: &str, marks: &[(bool, &str)]) -> String {
        let word = match self.state {
            State::Running if self.error.is_some() => &format!("{running}, unreachable"),
            State::Running => running,
            State::Starting => "starting",
            State::Changing => "changing",
            State::Failed => "failed",
        };
        let all = [&[(true, word)], marks, &[(self.demo, "demo")]].concat();
        list(all.into_iter().filter_map(|(holds, mark)| holds.then_some(mark)))
    }
}

/// Counters since each core or resource started.
#[derive(Debug, Deserialize, Serialize)]
pub struct Stats {
    pub cores: Vec<CoreStats>,
    /// For each section, those of its resources that count anything.
    #[serde(flatten)]
    pub sections: Json,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct CoreStats {
    pub cpu: usize,
    pub busy_seconds: f64,
    pub sleeps: u64,
}
