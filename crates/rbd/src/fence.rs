//! Keeping a former writer off an image, by Ceph's blocklist.
//!
//! An `exclusive-lock` would pass back to that writer on demand, and not every image has one. So a
//! user that must be the only writer leaves its address on the image's header while it is open, and
//! the next such user blocklists whatever address it finds there.

use std::ffi::{CStr, CString};
use std::ptr::null_mut;

use crate::Error;
use crate::image::{Image, check, filled, text};
use crate::library::{Handle, Library};

const ATTRIBUTE: &CStr = c"vhost-target.writer";

/// Long enough for a host that was frozen or cut off. Ceph's default is an hour.
const BLOCKLIST_SECONDS: u32 = 7 * 24 * 3600;

/// The header on which this client has left its address.
#[derive(Debug)]
pub(crate) struct Holder(CString);

impl Holder {
    /// Takes the address away. That fails, as it should, if a successor has blocklisted this client.
    ///
    /// # Safety
    ///
    /// `pool` is the image's, and open.
    pub(crate) unsafe fn leave(&self, library: &Library, pool: Handle) {
        // SAFETY: the caller's promise, and the texts outlive the call.
        unsafe { (library.rados_rmxattr)(pool, self.0.as_ptr(), ATTRIBUTE.as_ptr()) };
    }
}

impl Image {
    pub(crate) fn address(&self) -> Option<String> {
        let mut found = null_mut();
        // SAFETY: the cluster is connected. A call that succeeds gives a text for us to free.
        let all = unsafe {
            check((self.library.rados_getaddrs)(self.handles.cluster, &mut found)).ok()?;
            let all = CStr::from_ptr(found).to_string_lossy().into_owned();
            (self.library.rados_buffer_free)(found);
            all
        };
        // A list is in brackets, and all of its addresses mean the same client.
        let list = all.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        list.unwrap_or(&all).split(',').next().map(str::to_owned)
    }

    /// Once this returns, an OSD that has seen a request of ours takes none from `address`.
    pub(crate) fn blocklist(&self, address: &str) -> Result<(), Error> {
        let (library, cluster, named) = (self.library, self.handles.cluster, text(address)?);
        // SAFETY: the cluster is connected, and the text outlives the call.
        let outcome = unsafe {
            check((library.rados_blocklist_add)(cluster, named.as_ptr(), BLOCKLIST_SECONDS))
                .and_then(|()| check((library.rados_wait_for_latest_osdmap)(cluster)))
        };
        outcome.map_err(|cause| Error::Blocklist { address: address.to_owned(), cause })
    }

    /// Blocklists the last client that did this and has not closed the image.
    pub(crate) fn take_over(&self) -> Result<(), Error> {
        let (Some(id), Some(own)) = (&self.id, self.address()) else { return Ok(()) };
        let (library, pool) = (self.library, self.handles.pool);
        let header = text(format!("rbd_header.{id}"))?;
        let (object, name) = (header.as_ptr(), ATTRIBUTE.as_ptr());
        // SAFETY: the pool is open, the texts outlive the call, and the buffer has that length.
        let last =
            filled(|to, len| unsafe { (library.rados_getxattr)(pool, object, name, to, len) });
        let fenced = last.filter(|last| *last != own).map_or(Ok(()), |last| self.blocklist(&last));
        // SAFETY: as above.
        self.check(unsafe {
            (library.rados_setxattr)(pool, object, name, own.as_ptr().cast(), own.len())
        })?;
        *self.holder.lock() = Some(Holder(header));
        fenced
    }
}
