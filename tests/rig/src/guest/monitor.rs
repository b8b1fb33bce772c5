//! QEMU's machine protocol, for migration and hot-plug.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use crate::{WAIT_TIMEOUT, wait_until};

/// A connection to one QEMU. Its events are skipped.
pub struct Monitor(BufReader<UnixStream>);

impl Monitor {
    /// The arguments that make QEMU listen at `socket`.
    pub fn arguments(socket: &Path) -> [String; 2] {
        ["-qmp".into(), format!("unix:{},server=on,wait=off", socket.display())]
    }

    /// Waits for QEMU to listen.
    pub fn connect(socket: &Path) -> Result<Self> {
        let socket =
            wait_until("QEMU's monitor", WAIT_TIMEOUT, || Ok(UnixStream::connect(socket).ok()))?;
        socket.set_read_timeout(Some(WAIT_TIMEOUT))?;
        let mut monitor = Self(BufReader::new(socket));
        monitor.call("qmp_capabilities", json!({}))?;
        Ok(monitor)
    }

    /// Runs a command that must succeed.
    pub fn call(&mut self, command: &str, arguments: Value) -> Result<Value> {
        let request = json!({ "execute": command, "arguments": arguments });
        self.0.get_ref().write_all(request.to_string().as_bytes())?;
        loop {
            let mut line = String::new();
            ensure!(self.0.read_line(&mut line)? > 0, "QEMU ended during {command}");
            let mut message: Value = serde_json::from_str(&line)?;
            if let Some(error) = message.get("error") {
                bail!("{command} failed: {error}");
            } else if let Some(result) = message.get_mut("return") {
                return Ok(result.take());
            }
        }
    }

    /// Repeats a query until its `status` is `wanted`.
    pub fn await_status(&mut self, query: &str, wanted: &str) -> Result<()> {
        wait_until(&format!("{query} to say {wanted}"), 3 * WAIT_TIMEOUT, || {
            let answer = self.call(query, json!({}))?;
            ensure!(answer["status"] != "failed", "{query} says {answer}");
            Ok((answer["status"] == wanted).then_some(()))
        })
    }
}
