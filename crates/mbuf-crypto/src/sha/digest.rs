//! The hashing job.

use std::marker::PhantomData;

use super::tail::Tail;
use super::{BLOCK, Hash, HashLanes, HmacKey, Pads, State, to_bytes};
use crate::scheduler::{Engine, Finished, Ticket};
use crate::secret::{opaque_debug, starts_with};
use crate::{Cpu, Error, Job};

/// A job that computes one message's hash or HMAC.
///
/// ```
/// use mbuf_crypto::{Digest, Hash, batch};
///
/// let chunks: [&[u8]; 3] = [b"abc", b"", &[0; 5000]];
/// let mut digests = [[0; 32]; 3];
/// batch(chunks.iter().zip(&mut digests).map(|(chunk, digest)| {
///     Digest::new(Hash::Sha256, chunk, digest).expect("room for the digest")
/// }));
/// assert_eq!(digests[0][..4], [0xba, 0x78, 0x16, 0xbf]);
/// ```
#[must_use = "a job does nothing until it is run"]
pub struct Digest<'a> {
    work: HashWork<'a>,
    tag: Tag<'a>,
    has_ended: bool,
}

opaque_debug!(Digest<'_>);

impl<'a> Digest<'a> {
    /// A job that fills `digest` with the hash of `message`, or with the start of it.
    ///
    /// # Errors
    /// Fails unless `digest` is from 10 bytes to [`Hash::digest_len`], and `message` under 4 GiB.
    #[inline]
    pub fn new(hash: Hash, message: &'a [u8], digest: &'a mut [u8]) -> Result<Self, Error> {
        Self::with_cpu(hash, message, digest, Cpu::detect())
    }

    /// Like [`new`](Self::new), with only the kernels that `cpu` allows.
    #[inline]
    pub fn with_cpu(
        hash: Hash,
        message: &'a [u8],
        digest: &'a mut [u8],
        cpu: Cpu,
    ) -> Result<Self, Error> {
        Error::check_limit(message.len())?;
        let work = HashWork::plain(hash, cpu, message);
        Ok(Self { work, tag: Tag::new(hash, digest)?, has_ended: false })
    }

    /// A job that fills `tag` with the HMAC of `message`, or with the start of it.
    ///
    /// # Errors
    /// As for `new`.
    #[inline]
    pub fn hmac(key: &'a HmacKey, message: &'a [u8], tag: &'a mut [u8]) -> Result<Self, Error> {
        Error::check_limit(message.len())?;
        let work = HashWork::keyed(key, message);
        Ok(Self { work, tag: Tag::new(key.hash, tag)?, has_ended: false })
    }

    /// Whether the job's result is `expected`, compared in constant time. A job that no
    /// scheduler has returned has no result, and matches nothing.
    #[must_use]
    pub fn matches(&self, expected: &[u8]) -> bool {
        // SAFETY: the job holds the borrow, and no scheduler holds the job.
        let tag = unsafe { &*self.tag.bytes };
        self.has_ended && tag.len() == expected.len() && starts_with(tag, expected)
    }

    /// Gives back the buffer for the digest or tag.
    #[inline]
    pub fn into_output(self) -> &'a mut [u8] {
        // SAFETY: the job is given up.
        unsafe { self.tag.into_slice() }
    }
}

impl Job for Digest<'_> {}

impl<'a> Engine for Digest<'a> {
    type Lanes = HashLanes<(Tag<'a>, Ticket)>;

    #[inline]
    fn cost(&self) -> usize {
        HashWork::cost(self.work.message.len())
    }

    #[inline]
    unsafe fn run_alone(&self) {
        // SAFETY: the job holds the borrow.
        unsafe { self.tag.write(&self.work.run_alone()) }
    }

    #[inline(always)]
    unsafe fn start(&self, lanes: &mut Self::Lanes, ticket: Ticket, finished: &mut Finished) {
        // SAFETY: the caller keeps the borrows alive.
        unsafe { lanes.start(&self.work, (self.tag, ticket), Tag::deliver(finished)) }
    }

    unsafe fn advance(lanes: &mut Self::Lanes, finished: &mut Finished) -> bool {
        // SAFETY: the caller keeps the borrows alive.
        unsafe { lanes.advance(Tag::deliver(finished)) }
    }

    #[inline(always)]
    fn mark_ended(&mut self) {
        self.has_ended = true;
    }
}

/// A hash or an HMAC to compute.
pub(crate) struct HashWork<'a> {
    pub(super) hash: Hash,
    pub(super) cpu: Cpu,
    pub(super) pads: Option<&'a Pads>,
    pub(super) message: &'a [u8],
}

impl<'a> HashWork<'a> {
    #[inline]
    pub(super) fn plain(hash: Hash, cpu: Cpu, message: &'a [u8]) -> Self {
        Self { hash, cpu, pads: None, message }
    }

    #[inline]
    pub(crate) fn keyed(key: &'a HmacKey, message: &'a [u8]) -> Self {
        Self { hash: key.hash, cpu: key.cpu, pads: Some(&key.pads), message }
    }

    /// The padding and the outer hash are about two more blocks.
    #[inline]
    pub(crate) fn cost(len: usize) -> usize {
        len.saturating_add(2 * BLOCK)
    }

    /// The state to start from, and how many bytes led to it.
    #[inline]
    pub(super) fn origin(&self) -> (&'a State, usize) {
        self.pads.map_or((self.hash.initial(), 0), |pads| (&pads.inner, BLOCK))
    }

    pub(crate) fn run_alone(&self) -> State {
        self.run_with(&mut { Tail::EMPTY })
    }

    #[inline]
    pub(super) fn run_with(&self, tail: &mut Tail) -> State {
        let (&(mut state), prefix) = self.origin();
        let padded = tail.fill(self.message, prefix);
        self.hash.compress(&mut state, self.message);
        self.hash.compress(&mut state, &tail.bytes[padded]);
        self.pads.map_or(state, |pads| outer_alone(self.hash, pads.outer, &state))
    }
}

/// HMAC's outer hash, from the state after its pad.
#[inline]
pub(super) fn outer_alone(hash: Hash, mut state: State, inner: &State) -> State {
    let (mut block, len) = ([0; BLOCK], hash.digest_len());
    let mut words = *inner;
    match hash {
        Hash::Sha1 => words[5..].copy_from_slice(&[1 << 31, 0, 0]),
        Hash::Sha256 => block[len] = 0x80,
    }
    block[..32].copy_from_slice(&to_bytes(&words));
    block[BLOCK - 8..].copy_from_slice(&((BLOCK + len) as u64 * 8).to_be_bytes());
    hash.compress(&mut state, &block);
    state
}

/// Where a digest goes: a `&'a mut [u8]` that both a job and its lane can name.
#[derive(Clone, Copy)]
pub struct Tag<'a> {
    bytes: *mut [u8],
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: it stands for a `&mut [u8]`.
unsafe impl Send for Tag<'_> {}
// SAFETY: the same.
unsafe impl Sync for Tag<'_> {}

impl<'a> Tag<'a> {
    #[inline]
    pub(crate) fn new(hash: Hash, bytes: &'a mut [u8]) -> Result<Self, Error> {
        hash.check_tag(bytes.len())?;
        Ok(Self { bytes, borrow: PhantomData })
    }

    /// # Safety
    /// No copy is used while the slice is.
    #[inline]
    pub(crate) unsafe fn into_slice(self) -> &'a mut [u8] {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.bytes }
    }

    /// # Safety
    /// The job has not given the buffer back.
    #[inline]
    pub(crate) unsafe fn write(self, digest: &State) {
        // SAFETY: the caller's promise.
        let (tag, bytes) = (unsafe { self.into_slice() }, to_bytes(digest));
        // The usual lengths get a few stores of their own, in place of a call.
        match tag.len() {
            12 => tag.copy_from_slice(&bytes[..12]),
            16 => tag.copy_from_slice(&bytes[..16]),
            20 => tag.copy_from_slice(&bytes[..20]),
            32 => tag.copy_from_slice(&bytes),
            _ => write_any(tag, *digest),
        }
    }

    /// What hash lanes do with a job that has ended.
    ///
    /// # Safety
    /// As for `write`, for each job that it is called with.
    #[inline]
    pub(crate) unsafe fn deliver(finished: &mut Finished) -> impl FnMut(&(Self, Ticket), &State) {
        |&(tag, ticket), digest| {
            // SAFETY: the caller's promise.
            unsafe { tag.write(digest) };
            finished.push(ticket);
        }
    }
}

#[cold]
fn write_any(tag: &mut [u8], digest: State) {
    tag.copy_from_slice(&to_bytes(&digest)[..tag.len()]);
}
