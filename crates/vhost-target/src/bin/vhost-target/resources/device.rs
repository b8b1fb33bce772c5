//! What every vhost-user device has: the keys of its socket and queues, and its VMM's state.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::topology::access::{Access, Group, Mode, check_socket_length};
use crate::topology::host::{check_folder, check_socket_or_absent};
use crate::topology::spec::Folder;
use crate::topology::value::{Value, parsed, words};
use crate::topology::{Problem, schema};

const MAX_QUEUES: u16 = 256;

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

/// Declares, with the macro `$declare`, a spec that has a `socket`, and adds the keys that go with it.
macro_rules! with_socket {
    ($declare:ident! { struct $spec:ident { $($own:tt)+ } }) => {
        $declare! {
            struct $spec {
                $($own)+
                /// "server" listens, "client" connects to a VMM that does [default: server]
                mode: $crate::resources::device::Role = $crate::resources::device::Role::Server,
                /// The group that owns the socket
                socket_group: Option<$crate::topology::access::Group>,
                /// The socket's permissions [default: 0600, or 0660 with a group]
                socket_mode: Option<$crate::topology::access::Mode>,
            }
        }

        impl $spec {
            fn socket_keys(&self) -> $crate::resources::device::SocketKeys<'_> {
                let (path, group, mode) = (&self.socket, self.socket_group.as_ref(), self.socket_mode);
                $crate::resources::device::SocketKeys { path, role: self.mode, group, mode }
            }
        }
    };
}
pub(crate) use with_socket;

/// A spec's `socket`, `mode`, `socket_group` and `socket_mode`.
#[derive(Clone, Copy)]
pub(crate) struct SocketKeys<'a> {
    pub(crate) path: &'a Path,
    pub(crate) role: Role,
    pub(crate) group: Option<&'a Group>,
    pub(crate) mode: Option<Mode>,
}

impl SocketKeys<'_> {
    pub(crate) fn access(&self) -> Result<Access, Problem> {
        Access::new(self.group, self.mode).map_err(|problem| problem.under("socket_group"))
    }

    pub(crate) fn check(&self) -> Result<(), Problem> {
        check_socket_length(self.path).map_err(|problem| problem.under("socket"))?;
        match self.group.map(|_| "socket_group").or(self.mode.map(|_| "socket_mode")) {
            Some(key) if self.role == Role::Client => {
                let cause = "in client mode the VMM makes the socket";
                Err(Problem::new(cause, "remove this key, and set access in the VMM").under(key))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn survey(&self) -> Result<(), Problem> {
        self.access()?;
        // A VMM that listens may make the folder later.
        let is_to_be_made = self.role == Role::Server && !self.path.exists();
        let folder = if is_to_be_made { check_folder(self.path) } else { Ok(()) };
        folder.and_then(|()| check_socket_or_absent(self.path)).map_err(|p| p.under("socket"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Queues(pub(crate) u16);

impl Value for Queues {
    const PLACEHOLDER: &'static str = "COUNT";
    const EXPECTED: &'static str = "a whole number from 1 to 256";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        parsed(json, |text| text.parse().ok().filter(|n| (1..=MAX_QUEUES).contains(n)).map(Self))
    }

    fn write(&self) -> Json {
        self.0.into()
    }

    fn schema() -> Json {
        schema::whole(1, MAX_QUEUES.into())
    }
}

/// A device's socket and VMM, in `status`.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Attachment {
    pub(crate) socket: String,
    mode: String,
    pub(crate) connected: bool,
    features: u64,
    queues: Vec<QueueStatus>,
    /// The latest fault of a front end.
    last_error: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
struct QueueStatus {
    index: u16,
    size: u16,
    packed: bool,
    cpu: Option<usize>,
    error: Option<String>,
}

impl Attachment {
    pub(crate) fn of(keys: SocketKeys, device: Option<vhost_target::DeviceStatus>) -> Self {
        let queues = device.iter().flat_map(|device| &device.queues).map(|queue| QueueStatus {
            index: queue.index,
            size: queue.size,
            packed: queue.packed,
            cpu: queue.cpu,
            error: queue.error.clone(),
        });
        Self {
            socket: keys.path.display().to_string(),
            mode: keys.role.word().to_owned(),
            connected: device.as_ref().is_some_and(|device| device.connected),
            features: device.as_ref().map_or(0, |device| device.features),
            queues: queues.collect(),
            last_error: device.and_then(|device| device.last_error),
        }
    }

    /// The word for a device that runs.
    pub(crate) fn state(&self) -> &'static str {
        if self.connected { "connected" } else { "waiting" }
    }

    /// Such as "2 packed".
    pub(crate) fn queues(&self) -> Option<String> {
        let layout = if self.queues.first()?.packed { "packed" } else { "split" };
        Some(format!("{} {layout}", self.queues.len()))
    }

    /// What has gone wrong, each with the part of the device where it did.
    pub(crate) fn troubles(&self) -> impl Iterator<Item = (String, &str)> {
        let queues = (self.queues.iter())
            .filter_map(|queue| Some((format!("queue {}", queue.index), queue.error.as_deref()?)));
        self.last_error.iter().map(|why| ("last error".to_owned(), why.as_str())).chain(queues)
    }
}
