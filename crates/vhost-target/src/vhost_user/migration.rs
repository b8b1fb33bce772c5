//! A device's disks as a guest arrives and leaves ("Migration").
//!
//! The protocol has no message for either. A guest is here from when a ring first runs. It has left
//! when its VMM stops the last ring while logging, or hangs up. A guest that is only paused or
//! rebooted keeps its disks.

use std::io;
use std::sync::Arc;

use bdev::Bdev;
use futures_channel::oneshot;

use crate::cores::{Tenant, Wish};
use crate::device::Device;
use crate::disk;
use crate::report::Report;

pub(super) struct Residence {
    device: Arc<dyn Device>,
    pub(super) is_here: bool,
    /// The guest was here under the process that has handed its device over.
    pub(super) was_here: bool,
}

impl Residence {
    pub(super) fn new(device: Arc<dyn Device>) -> Self {
        Self { device, is_here: false, was_here: false }
    }

    /// Asks for the disks' locks. Requests stay in their rings until those are granted.
    pub(super) fn arrive(&mut self) {
        if !std::mem::replace(&mut self.is_here, true) {
            self.device.disks().iter().for_each(|(bdev, meter)| meter.claim(&**bdev));
        }
    }

    /// Takes up that process's claims, once it is certain to have no more use for them.
    pub(super) fn resume(&mut self) {
        if std::mem::take(&mut self.was_here) {
            self.arrive();
        }
    }

    /// Flushes, since a flush on the next host does not reach a cache on this one.
    pub(super) async fn depart(&mut self, tenant: &Tenant, report: &Report) {
        if !self.is_here {
            return;
        }
        for (bdev, _) in self.device.disks() {
            if !bdev.info().read_only()
                && let Err(cause) = flush(tenant, bdev).await
            {
                report.error(format_args!("the flush for a migration failed: {cause}"));
            }
        }
        self.let_go();
    }

    fn let_go(&mut self) {
        self.is_here = false;
        self.device.disks().iter().for_each(|(_, meter)| meter.drop_claim());
    }
}

impl Drop for Residence {
    fn drop(&mut self) {
        self.let_go();
    }
}

async fn flush(tenant: &Tenant, bdev: Arc<dyn Bdev>) -> io::Result<()> {
    let (reply, flushed) = oneshot::channel();
    let is_near = |node| bdev.is_near(node);
    let seat = tenant.seat(&Wish { is_light: true, is_near: Some(&is_near), ..Wish::default() })?;
    let start = seat.run(move |core| {
        disk::start_flush(core, bdev, move |result| _ = reply.send(result));
        Ok(())
    });
    start.await?;
    flushed.await.map_err(io::Error::other)?.map_err(io::Error::other)
}
