//! Whether a read-only image is still there.
//!
//! Such an image has no watch, so Ceph lets it be removed, and librbd then reads its missing objects
//! as holes. A read that has found a hole therefore counts only once the image is seen to exist.

use std::ffi::{CStr, CString, c_int, c_void};
use std::ptr::null_mut;

use guest_mem::Scatter;

use crate::image::{Image, check, text};
use crate::library::Callback;

const CLASS: &CStr = c"rbd";
const SECTOR: usize = 512;

/// A call to Ceph's `rbd` object class that fails with `ENOENT` once the image is gone.
#[derive(Debug)]
pub(crate) struct Presence {
    object: CString,
    method: &'static CStr,
    input: Vec<u8>,
    /// How many bytes in a row lie in one object.
    stripe_unit: u64,
}

impl Presence {
    /// `None` if the image has no id, or the user may not ask.
    pub(crate) fn of(image: &Image, snapshot: Option<&str>) -> Option<Self> {
        let (library, id, mut stripe_unit) = (image.library, image.id.as_ref()?, 0);
        // SAFETY: the image is open.
        check(unsafe { (library.rbd_get_stripe_unit)(image.handle(), &mut stripe_unit) }).ok()?;
        let (object, method, input) = if let Some(snapshot) = snapshot {
            let (name, mut number) = (text(snapshot).ok()?, 0);
            // SAFETY: the image is open, and the text outlives the call.
            let status =
                unsafe { (library.rbd_snap_get_id)(image.handle(), name.as_ptr(), &mut number) };
            check(status).ok()?;
            (format!("rbd_header.{id}"), c"get_size", number.to_le_bytes().to_vec())
        } else {
            // An image leaves the directory before its data goes, and stays in it when renamed.
            let len = u32::try_from(id.len()).ok()?.to_le_bytes();
            ("rbd_directory".to_owned(), c"dir_get_name", [&len, id.as_bytes()].concat())
        };
        let stripe_unit = stripe_unit.max(SECTOR as u64);
        let this = Self { object: text(object).ok()?, method, input, stripe_unit };
        (this.check(image) >= 0).then_some(this)
    }

    /// Waits for the answer, which is an error number, negated, if the image is gone.
    pub(crate) fn check(&self, image: &Image) -> c_int {
        let (Self { object, method, input, .. }, mut output) = (self, [0; 4096]);
        // SAFETY: the pool is open, and the texts and buffers, of these lengths, outlive the call.
        unsafe {
            (image.library.rados_exec)(
                image.handles.pool,
                object.as_ptr(),
                CLASS.as_ptr(),
                method.as_ptr(),
                input.as_ptr().cast(),
                input.len(),
                output.as_mut_ptr(),
                output.len(),
            )
        }
    }

    /// Asks without waiting. `done` is called unless this returns an error number, negated.
    ///
    /// # Safety
    ///
    /// `done` must be safe to call with the completion and `argument`, until it has been called.
    pub(crate) unsafe fn start(
        &self,
        image: &Image,
        done: Callback,
        argument: *mut c_void,
    ) -> c_int {
        let (Self { object, method, input, .. }, library, mut end) =
            (self, image.library, null_mut());
        // SAFETY: the pool is open, librados copies the texts and the input, and no output is taken.
        unsafe {
            let status = (library.rados_aio_create_completion2)(argument, done, &mut end);
            if status < 0 {
                return status;
            }
            let status = (library.rados_aio_exec)(
                image.handles.pool,
                object.as_ptr(),
                end,
                CLASS.as_ptr(),
                method.as_ptr(),
                input.as_ptr().cast(),
                input.len(),
                null_mut(),
                0,
            );
            if status < 0 {
                (library.rados_aio_release)(end);
            }
            status
        }
    }

    /// Whether what was read at `offset` has nothing but zeros from one of its objects.
    pub(crate) fn has_hole(&self, offset: u64, data: &Scatter) -> bool {
        let is_zero = |at| data.read::<[u8; SECTOR]>(at).is_ok_and(|it| it == [0; SECTOR]);
        let mut start = 0;
        while start < data.len() {
            let rest = self.stripe_unit - (offset + start as u64) % self.stripe_unit;
            let end = usize::try_from(rest).map_or(data.len(), |rest| data.len().min(start + rest));
            if (start..end).step_by(SECTOR).all(is_zero) {
                return true;
            }
            start = end;
        }
        false
    }
}
