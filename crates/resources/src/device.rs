//! What every vhost-user device has: the keys of its socket and queues, and its VMM's state.

use control_api::status::{Attachment, QueueStatus};
use engine::topology::spec::Folder;
use engine::topology::value::{Value, parsed};
use engine::topology::{Problem, schema};
pub use engine::{Role, SocketKeys};
use serde_json::Value as Json;

const MAX_QUEUES: u16 = 256;

/// Declares, with the macro `$declare`, a spec that has a `socket`, and adds the keys that go with it.
macro_rules! with_socket {
    ($declare:ident! { struct $spec:ident { $($own:tt)+ } }) => {
        $declare! {
            struct $spec {
                $($own)+
                /// "server" listens, "client" connects to a VMM that does [default: server]
                mode: $crate::device::Role = $crate::device::Role::Server,
                /// The group that owns the socket
                socket_group: Option<engine::topology::access::Group>,
                /// The socket's permissions [default: 0600, or 0660 with a group]
                socket_mode: Option<engine::topology::access::Mode>,
            }
        }

        impl $spec {
            fn socket_keys(&self) -> $crate::device::SocketKeys<'_> {
                let (path, group, mode) = (&self.socket, self.socket_group.as_ref(), self.socket_mode);
                $crate::device::SocketKeys { path, role: self.mode, group, mode }
            }
        }
    };
}
pub(crate) use with_socket;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Queues(pub u16);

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

/// A device's socket and VMM, for `status`.
pub(crate) fn attachment(
    keys: SocketKeys,
    device: Option<virtio_devices::DeviceStatus>,
) -> Attachment {
    let queues = device.iter().flat_map(|device| &device.queues).map(|queue| QueueStatus {
        index: queue.index,
        size: queue.size,
        packed: queue.packed,
        cpu: queue.cpu,
        error: queue.error.clone(),
    });
    Attachment {
        socket: keys.path.display().to_string(),
        mode: keys.role.word().to_owned(),
        connected: device.as_ref().is_some_and(|device| device.connected),
        features: device.as_ref().map_or(0, |device| device.features),
        queues: queues.collect(),
        last_error: device.and_then(|device| device.last_error),
    }
}
