//! `[blk.NAME]`: a virtio-blk device on a vhost-user socket.

use std::path::PathBuf;

use serde_json::Value as Json;

use super::access::{Access, Group, Mode, check_socket_length};
use super::spec::{Folder, spec};
use super::value::{Value, parsed, verbatim, words};
use super::{Name, Problem};
use crate::text::quoted;

const DEFAULT_QUEUES: u16 = 64;
const MAX_QUEUES: u16 = 256;
/// VIRTIO_BLK_ID_BYTES (virtio 1.2, section 5.2.6).
const MAX_SERIAL_BYTES: usize = 20;

spec! {
    struct BlkSpec {
        /// The bdev to serve
        bdev: Name,
        /// The vhost-user socket
        socket: PathBuf,
        /// The most queues a VM may use, from 1 to 256 [default: 64]
        queues: Option<Queues>,
        /// Refuse writes
        read_only: bool = false,
        /// Up to 20 printable ASCII characters [default: from the name]
        serial: Option<Serial>,
        /// Let writes complete before they are durable, until a flush [default: true]
        write_cache: bool = true,
        /// "server" listens, "client" connects to a VMM that does [default: server]
        mode: Role = Role::Server,
        /// The group that owns the socket
        socket_group: Option<Group>,
        /// The socket's permissions [default: 0600, or 0660 with a group]
        socket_mode: Option<Mode>,
    }
}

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

impl BlkSpec {
    pub(crate) fn serial(&self, name: &Name) -> String {
        self.serial.as_ref().map_or_else(|| name.abbreviated(MAX_SERIAL_BYTES), |own| own.0.clone())
    }

    pub(crate) fn queues(&self) -> u16 {
        self.queues.map_or(DEFAULT_QUEUES, |queues| queues.0)
    }

    pub(crate) fn access(&self) -> Result<Access, Problem> {
        Access::new(self.socket_group.as_ref(), self.socket_mode)
            .map_err(|problem| problem.under("socket_group"))
    }

    /// Whether a running device can become `next` without its VM noticing.
    pub(super) fn can_become(&self, next: &Self, name: &Name) -> bool {
        let as_seen = |spec: &Self| Self {
            queues: Some(Queues(spec.queues())),
            serial: Some(Serial(spec.serial(name))),
            socket_group: None,
            socket_mode: None,
            ..spec.clone()
        };
        as_seen(self) == as_seen(next)
    }

    pub(super) fn check(&self) -> Result<(), Problem> {
        check_socket_length(&self.socket).map_err(|problem| problem.under("socket"))?;
        let needs_our_socket = (self.socket_group.as_ref().map(|_| "socket_group"))
            .or(self.socket_mode.map(|_| "socket_mode"));
        match needs_our_socket {
            Some(key) if self.mode == Role::Client => {
                let cause = "in client mode the VMM makes the socket";
                Err(Problem::new(cause, "remove this key, and set access in the VMM").under(key))
            }
            _ => Ok(()),
        }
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
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Serial(String);

impl Value for Serial {
    const PLACEHOLDER: &'static str = "TEXT";
    const EXPECTED: &'static str = "1 to 20 printable ASCII characters";

    fn read(json: &Json, _: Folder) -> Result<Self, Problem> {
        let text = verbatim::<Self>(json)?;
        let cause = match text.len() {
            _ if !text.bytes().all(|byte| matches!(byte, b' '..=b'~')) => "is not printable ASCII",
            0 => "is empty",
            1..=MAX_SERIAL_BYTES => return Ok(Self(text.to_owned())),
            _ => "is too long",
        };
        let cause = format!("the serial {} {cause}", quoted(text));
        Err(Problem::new(cause, format_args!("give {}", Self::EXPECTED)))
    }

    fn write(&self) -> Json {
        self.0.as_str().into()
    }
}
