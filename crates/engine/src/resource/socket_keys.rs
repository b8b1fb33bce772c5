//! The keys of a device's Unix socket.

use std::path::Path;

use serde_json::Value as Json;

use crate::topology::Problem;
use crate::topology::access::{Access, Group, Mode, check_socket_length};
use crate::topology::host::{check_folder, check_socket_or_absent};
use crate::topology::value::{Value, words};

words! {
    /// Which end of the socket the daemon is.
    enum Role { Server = "server", Client = "client" } unless permissions
}

fn permissions(json: &Json) -> Result<(), Problem> {
    if Mode::read(json, None).is_err() {
        return Ok(());
    }
    let cause = "the mode is \"server\" or \"client\"";
    Err(Problem::new(cause, "for permissions, use socket_mode"))
}

/// A spec's `socket`, `mode`, `socket_group` and `socket_mode`.
#[derive(Clone, Copy)]
pub struct SocketKeys<'a> {
    /// The key `socket`.
    pub path: &'a Path,
    /// The key `mode`.
    pub role: Role,
    /// The key `socket_group`.
    pub group: Option<&'a Group>,
    /// The key `socket_mode`.
    pub mode: Option<Mode>,
}

impl SocketKeys<'_> {
    /// Looks the group up.
    pub fn access(&self) -> Result<Access, Problem> {
        Access::new(self.group, self.mode).map_err(|problem| problem.under("socket_group"))
    }

    /// Finds keys that contradict each other.
    pub fn check(&self) -> Result<(), Problem> {
        check_socket_length(self.path).map_err(|problem| problem.under("socket"))?;
        match self.group.map(|_| "socket_group").or(self.mode.map(|_| "socket_mode")) {
            Some(key) if self.role == Role::Client => {
                let cause = "in client mode the VMM makes the socket";
                Err(Problem::new(cause, "remove this key, and set access in the VMM").under(key))
            }
            _ => Ok(()),
        }
    }

    /// Checks that the socket could be made on this host.
    pub fn preflight(&self) -> Result<(), Problem> {
        self.access()?;
        // A VMM that listens may make the folder later.
        let is_to_be_made = self.role == Role::Server && !self.path.exists();
        let folder = if is_to_be_made { check_folder(self.path) } else { Ok(()) };
        folder.and_then(|()| check_socket_or_absent(self.path)).map_err(|p| p.under("socket"))
    }
}
