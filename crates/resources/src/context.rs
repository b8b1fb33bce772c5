//! What the standard kinds add to the engine's [`Context`].

use std::sync::Arc;

use bdev::Bdev;
use engine::topology::{Name, Problem};
use engine::{Context, SocketKeys};
use virtio_devices::Endpoint;

use crate::section;

/// A [`Context`]'s bdevs and sockets.
pub trait ContextExt {
    /// One of the bdevs that the resource uses.
    fn bdev(&self, name: &Name) -> Result<Arc<dyn Bdev>, Problem>;

    /// Where a device that is starting meets its VMM.
    fn endpoint(&self, keys: SocketKeys) -> Result<Endpoint, Problem>;
}

impl ContextExt for Context<'_> {
    fn bdev(&self, name: &Name) -> Result<Arc<dyn Bdev>, Problem> {
        self.base_bdev(&section::BDEV.id(name))
    }

    fn endpoint(&self, keys: SocketKeys) -> Result<Endpoint, Problem> {
        match &self.socket {
            Some(socket) => socket.listener().map(Endpoint::Listen),
            None => Ok(Endpoint::Connect(keys.path.to_owned())),
        }
    }
}
