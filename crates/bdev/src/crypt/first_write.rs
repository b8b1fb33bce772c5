//! Notices when a device has first stored something, so that its owner can remember that.

use std::fmt;
use std::sync::{Mutex, OnceLock, PoisonError};

use crate::{Op, Request};

type Witness = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(super) struct FirstWrite {
    offset: OnceLock<u64>,
    witness: Mutex<Option<Witness>>,
}

impl FirstWrite {
    pub(super) fn offset(&self) -> Option<u64> {
        self.offset.get().copied()
    }

    pub(super) fn set_witness(&self, witness: Witness) {
        *self.witness.lock().unwrap_or_else(PoisonError::into_inner) = Some(witness);
    }

    /// Takes note of a request that the base has returned. Returns whether a write is durable
    /// now, after which the channel need not call this again.
    #[inline]
    pub(super) fn note(&self, request: &Request) -> bool {
        let is_durable = match request.op() {
            _ if request.result().is_err() => false,
            Op::Write => {
                self.offset.get_or_init(|| request.offset());
                request.is_durable()
            }
            Op::Flush => self.offset().is_some(),
            _ => false,
        };
        if is_durable {
            self.tell();
        }
        is_durable
    }

    #[cold]
    fn tell(&self) {
        let witness = self.witness.lock().unwrap_or_else(PoisonError::into_inner).take();
        witness.into_iter().for_each(|witness| witness());
    }
}

impl fmt::Debug for FirstWrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.offset.fmt(f)
    }
}
