//! The checks that come before a device is formatted.

use std::sync::Arc;

use bdev::{Bdev, Blocking, IoError, Op, Opening};
use executor::{Executor, PollMode};
use lease::BLOCK_BYTES;

use super::examine::{self, QUICK_SCAN_BYTES, failed};
use super::leasing::on_thread;
use crate::format::superblock::{self, Label, SIZE};
use crate::geometry::LOG_START;
use crate::member::Device;
use crate::stripe::buffer::Buffer;
use crate::stripe::member_io::MemberChannels;
use crate::{Error, Member};

/// Where a pool has its lease.
const POOL_LEASE: u64 = 32 << 10;

/// The offsets at which a device with this label may have a lease.
fn lease_offsets(base: &dyn Bdev, label: Option<&Label>) -> Vec<u64> {
    let offsets = [POOL_LEASE].into_iter().chain(label.map(|it| it.table.geometry.lease()));
    offsets.filter(|offset| offset + BLOCK_BYTES as u64 <= base.info().size()).collect()
}

/// Fails if a daemon is using `base` for a pool or as a member of an array. It writes nothing, and
/// blocks until the lease of a daemon that was lost has run out.
///
/// `name` is for the log, and `adopt` is as in [`lease::Options::adopt`].
pub fn check_unleased(base: &Arc<dyn Bdev>, name: &str, adopt: bool) -> Result<(), lease::Error> {
    if base.info().size() < LOG_START {
        return Ok(());
    }
    lease::clear_fence(base);
    if !base.is_exclusive() {
        base.drop_cache(0..LOG_START).map_err(IoError::from)?;
    }
    let superblocks = Blocking::new(base.clone()).map_err(IoError::from)?.read(0, 2 * SIZE)?;
    let label = superblock::decode(&superblocks).ok();
    lease_offsets(&**base, label.as_ref()).into_iter().try_for_each(|offset| {
        lease::Options::new(offset, [0; 16]).label(name).adopt(adopt).check_unused(base)
    })
}

/// Does [`check_unleased`] on a thread of its own, unless the device plainly has no lease.
pub(super) async fn check_free(
    channels: &mut MemberChannels,
    device: &Arc<Device>,
    label: Option<&Label>,
    adopt: bool,
) -> Result<(), Error> {
    // This host's cache of a shared block device may lack what another host has written.
    let mut may_have_lease = !device.is_remote && !device.bdev.is_exclusive();
    let buffer = Buffer::new(BLOCK_BYTES)?;
    channels.set(0, Some(device));
    for offset in lease_offsets(&*device.bdev, label) {
        channels.transfer(0, (Op::Read, offset), &buffer, 0..BLOCK_BYTES);
        channels.finish().await.map_err(failed("read", device))?;
        may_have_lease |= lease::is_block(&buffer);
    }
    if !may_have_lease {
        return Ok(());
    }
    let (base, name) = (device.bdev.clone(), format!("{:?}", device.name));
    let checked = on_thread(move || check_unleased(&base, &name, adopt)).await?;
    checked.map_err(|cause| Error::Lease { member: device.name.clone(), cause })
}

impl Member {
    /// Fails with [`Error::NotBlank`] if a brief look finds data, and no array's superblock. It
    /// writes nothing, and blocks.
    pub fn check_blank(&self) -> Result<(), Error> {
        let Ok(device) = self.device() else { return Ok(()) };
        let mut executor = Executor::new(PollMode::Adaptive)?;
        let local = executor.local().clone();
        executor.block_on(async move {
            let waker = std::future::poll_fn(|cx| cx.waker().clone().into()).await;
            let mut channels = MemberChannels::new(&Opening::new(&local, &waker, super::DEPTH));
            match examine::label(&mut channels, &device).await? {
                Ok(_) => Ok(()),
                Err(_) => examine::blank(&mut channels, &device, QUICK_SCAN_BYTES).await.map(drop),
            }
        })
    }
}
