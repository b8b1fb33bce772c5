//! Notices when a device has first stored something, so that its owner can remember that.

use std::fmt;
use std::sync::OnceLock;

use parking_lot::Mutex;

use crate::{Op, Request};

type Callback = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(super) struct FirstWrite {
    offset: OnceLock<u64>,
    callback: Mutex<Option<Callback>>,
}

impl FirstWrite {
    pub(super) fn offset(&self) -> Option<u64> {
        self.offset.get().copied()
    }

    pub(super) fn set_callback(&self, callback: Callback) {
        *self.callback.lock() = Some(callback);
    }

    /// Takes note of a request that the base has returned. Returns whether a write is durable
    /// now, after which the channel need not call this again.
    #[inline]
    pub(super) fn note(&self, request: &Request) -> bool {
        let is_durable = match request.op() {
            _ if request.result().is_err() => false,
            Op::Write => {
                self.offset.get_or_init(|| request.offset());
                request.is_fua()
            }
            Op::Flush => self.offset().is_some(),
            _ => false,
        };
        if is_durable {
            self.notify();
        }
        is_durable
    }

    #[cold]
    fn notify(&self) {
        let callback = self.callback.lock().take();
        callback.into_iter().for_each(|callback| callback());
    }
}

impl fmt::Debug for FirstWrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.offset.fmt(f)
    }
}
