//! SPDK's methods and configuration files, driven by SPDK's own client.

mod config;
mod generated;
mod methods;

use rig::{Daemon, SpdkClient, require};
use serde_json::Value;

use crate::start;

/// A daemon with nothing in it, and the client.
struct Session {
    client: SpdkClient,
    daemon: Daemon,
}

impl Session {
    /// `None` if the test must be skipped.
    fn start() -> Option<Self> {
        let daemon = start("");
        Some(Self { client: require(SpdkClient::start(daemon.dir()))?, daemon })
    }

    fn try_on(&mut self, daemon: Option<&Daemon>, line: &str) -> Result<String, String> {
        self.client.run(&daemon.unwrap_or(&self.daemon).control_socket(), line).unwrap()
    }

    /// Runs lines that must succeed, and returns what the last printed.
    #[track_caller]
    fn ok(&mut self, lines: &str) -> String {
        let mut printed = String::new();
        for line in lines.lines() {
            match self.try_on(None, line) {
                Ok(text) => printed = text.trim().to_owned(),
                Err(error) => panic!("{line}: {error}"),
            }
        }
        printed
    }

    #[track_caller]
    fn json(&mut self, line: &str) -> Value {
        serde_json::from_str(&self.ok(line)).unwrap()
    }

    /// The daemon's error, without the request that the client prints before it.
    #[track_caller]
    fn refused(&mut self, line: &str) -> String {
        let printed = self.try_on(None, line).expect_err(line);
        printed.split_once("response:").expect(&printed).1.replace("\\\"", "\"")
    }

    fn blank_file(&self, name: &str, mib: u64) {
        std::fs::File::create(self.daemon.path(name)).unwrap().set_len(mib << 20).unwrap();
    }
}

/// One member of each entry of a list.
fn column(list: &Value, pointer: &str) -> Value {
    list.as_array().unwrap().iter().map(|it| it.pointer(pointer).cloned()).collect()
}
