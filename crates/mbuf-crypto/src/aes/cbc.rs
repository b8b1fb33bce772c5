//! The CBC encryption job.

use super::{AesKey, BLOCK, Block, CbcLanes, Cipher};
use crate::in_out::Span;
use crate::scheduler::{Engine, Finished, Ticket};
use crate::secret::opaque_debug;
use crate::{Error, InOut, Job};

/// A job that encrypts one buffer with AES-CBC (NIST SP 800-38A), without padding.
#[must_use = "a job does nothing until it is run"]
pub struct CbcEncrypt<'a> {
    key: &'a AesKey,
    iv: Block,
    data: InOut<'a>,
}

opaque_debug!(CbcEncrypt<'_>);

impl<'a> CbcEncrypt<'a> {
    /// Describes the job.
    ///
    /// # Errors
    /// Fails unless `data` is a whole number of 16-byte blocks, and under 4 GiB.
    #[inline]
    pub fn new(key: &'a AesKey, iv: [u8; 16], data: impl Into<InOut<'a>>) -> Result<Self, Error> {
        let data = data.into();
        Error::check_whole(data.span.len, BLOCK)?;
        Error::check_limit(data.span.len)?;
        Ok(Self { key, iv, data })
    }

    /// Gives back the whole output buffer; an empty one after [`InOut::from_raw`].
    #[inline]
    pub fn into_output(self) -> &'a mut [u8] {
        self.data.into_output()
    }

    #[inline]
    fn work(&self) -> CbcWork<'_> {
        CbcWork { key: self.key, iv: &self.iv, span: &self.data.span }
    }
}

impl Job for CbcEncrypt<'_> {}

impl Engine for CbcEncrypt<'_> {
    type Lanes = CbcLanes<Ticket>;

    #[inline]
    fn cost(&self) -> usize {
        self.data.span.len
    }

    #[inline(always)]
    unsafe fn run_alone(&self) {
        // SAFETY: the job holds the borrow, and `new` checked the length.
        unsafe { self.work().run_alone() }
    }

    #[inline(always)]
    unsafe fn start(&self, lanes: &mut Self::Lanes, ticket: Ticket, finished: &mut Finished) {
        // SAFETY: the caller keeps the borrows alive, and `new` checked the length.
        unsafe { lanes.start(&self.work(), ticket, |ticket| finished.push(ticket)) }
    }

    unsafe fn advance(lanes: &mut Self::Lanes, finished: &mut Finished) -> bool {
        // SAFETY: the caller keeps the borrows alive.
        unsafe { lanes.advance(|ticket| finished.push(ticket)) }
    }
}

/// An encryption of whole blocks, under 4 GiB.
pub(crate) struct CbcWork<'a> {
    pub(crate) key: &'a AesKey,
    pub(crate) iv: &'a Block,
    pub(crate) span: &'a Span,
}

impl CbcWork<'_> {
    /// # Safety
    /// The span is live.
    #[inline(always)]
    pub(crate) unsafe fn run_alone(&self) {
        // SAFETY: the caller's promise.
        unsafe {
            match &self.key.0 {
                Cipher::Native(keys, kernels) => (kernels.encrypt_cbc)(keys, self.iv, self.span),
                Cipher::Portable(cipher) => cipher.encrypt_cbc(*self.iv, *self.span),
            }
        }
    }
}
