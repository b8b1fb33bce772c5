//! CBC chained with HMAC, as ESP uses them (RFC 4303, 3.3.2.1 and 3.4.4.1).

use std::marker::PhantomData;
use std::slice;

use crate::aes::{BLOCK, Block, CbcLanes, CbcWork};
use crate::in_out::Span;
use crate::scheduler::{Engine, Finished, Ticket};
use crate::secret::{opaque_debug, starts_with};
use crate::sha::{HashLanes, HashWork, State, Tag, to_bytes};
use crate::{AesKey, Error, HmacKey, InOut, Job};

/// A job that encrypts a packet after its header, then computes the HMAC of all of it.
///
/// In ESP the header is the SPI, the sequence number and the IV, and the caller pads the rest.
///
/// ```
/// use mbuf_crypto::{AesKey, CbcHmacOpen, CbcHmacSeal, Hash, HmacKey, Job};
///
/// let (cipher, mac) = (AesKey::new(&[1; 16])?, HmacKey::new(Hash::Sha256, &[2; 32]));
/// let (iv, mut tag) = ([3; 16], [0; 16]);
/// let mut packet = [&b"spi.seq."[..], &iv, b"sixteen of them!"].concat();
/// CbcHmacSeal::new(&cipher, &mac, iv, &mut packet[..], 24, &mut tag)?.run();
///
/// let mut verdict = Ok(());
/// CbcHmacOpen::new(&cipher, &mac, iv, &mut packet[..], 24, &tag, &mut verdict)?.run();
/// verdict?;
/// assert_eq!(&packet[24..], b"sixteen of them!");
/// # Ok::<(), mbuf_crypto::Error>(())
/// ```
#[must_use = "a job does nothing until it is run"]
pub struct CbcHmacSeal<'a> {
    cipher: &'a AesKey,
    mac: &'a HmacKey,
    iv: Block,
    packet: InOut<'a>,
    header_len: usize,
    trailer_len: usize,
    tag: Tag<'a>,
}

opaque_debug!(CbcHmacSeal<'_>);

impl<'a> CbcHmacSeal<'a> {
    /// Describes the job. The first `header_len` bytes of `packet` reach the output as they are.
    ///
    /// # Errors
    /// Fails unless whole 16-byte blocks follow the header, the packet is under 4 GiB, and `tag`
    /// is from 10 bytes to a whole digest.
    #[inline]
    pub fn new(
        cipher: &'a AesKey,
        mac: &'a HmacKey,
        iv: [u8; 16],
        packet: impl Into<InOut<'a>>,
        header_len: usize,
        tag: &'a mut [u8],
    ) -> Result<Self, Error> {
        let packet = packet.into();
        check_lengths(packet.span, header_len)?;
        let tag = Tag::new(mac.hash(), tag)?;
        Ok(Self { cipher, mac, iv, packet, header_len, trailer_len: 0, tag })
    }

    /// Has the HMAC also cover the `len` bytes that follow the packet in its buffer, which are not
    /// encrypted. ESP puts the high half of an extended sequence number there.
    ///
    /// # Errors
    /// Fails unless the packet is an [`InOut::prefix`] of a buffer that has them.
    #[inline]
    pub fn with_trailer(self, len: usize) -> Result<Self, Error> {
        self.packet.check_trailer(len)?;
        Ok(Self { trailer_len: len, ..self })
    }

    /// Gives back the whole output buffer, and the tag.
    #[inline]
    pub fn into_output(self) -> (&'a mut [u8], &'a mut [u8]) {
        // SAFETY: the job is given up.
        (self.packet.into_output(), unsafe { self.tag.into_slice() })
    }

    /// Copies the header, and returns what to encrypt and what to do after that.
    ///
    /// # Safety
    /// Nothing else is using the job's buffers.
    #[inline(always)]
    unsafe fn begin(&self) -> (Span, Signing<'a>) {
        let packet = self.packet.span;
        // SAFETY: the job holds the borrow, and `new` checked the length.
        let span = unsafe { pass_header(packet, self.header_len) };
        let len = packet.len + self.trailer_len;
        (span, Signing { mac: self.mac, output: packet.output, len, tag: self.tag })
    }
}

/// The HMAC that follows an encryption.
#[derive(Clone, Copy)]
pub struct Signing<'a> {
    mac: &'a HmacKey,
    output: *const u8,
    len: usize,
    tag: Tag<'a>,
}

impl<'a> Signing<'a> {
    /// # Safety
    /// The encryption has ended, and the output is live while the result is used.
    #[inline]
    unsafe fn work(&self) -> HashWork<'a> {
        // SAFETY: the caller's promise.
        HashWork::keyed(self.mac, unsafe { slice::from_raw_parts(self.output, self.len) })
    }

    /// What cipher lanes do with a job that has ended.
    ///
    /// # Safety
    /// The borrows of every job in either kind of lane are alive.
    #[inline]
    unsafe fn hand_on(
        lanes: &mut HashLanes<(Tag<'a>, Ticket)>,
        finished: &mut Finished,
    ) -> impl FnMut((Self, Ticket)) {
        // SAFETY: the caller's promise.
        |(signing, ticket)| unsafe {
            lanes.start(&signing.work(), (signing.tag, ticket), Tag::deliver(finished));
        }
    }
}

impl Job for CbcHmacSeal<'_> {}

impl<'a> Engine for CbcHmacSeal<'a> {
    type Lanes = (CbcLanes<(Signing<'a>, Ticket)>, HashLanes<(Tag<'a>, Ticket)>);

    #[inline]
    fn cost(&self) -> usize {
        HashWork::cost(self.packet.span.len)
    }

    unsafe fn run_alone(&self) {
        // SAFETY: the job holds the borrows.
        unsafe {
            let (span, signing) = self.begin();
            let encryption = CbcWork { key: self.cipher, iv: &self.iv, span: &span };
            encryption.run_alone();
            signing.tag.write(&signing.work().run_alone());
        }
    }

    #[inline(always)]
    unsafe fn start(&self, lanes: &mut Self::Lanes, ticket: Ticket, finished: &mut Finished) {
        let (cipher, hash) = lanes;
        // SAFETY: the caller keeps the borrows alive.
        unsafe {
            let (span, signing) = self.begin();
            let encryption = CbcWork { key: self.cipher, iv: &self.iv, span: &span };
            cipher.start(&encryption, (signing, ticket), Signing::hand_on(hash, finished));
        }
    }

    unsafe fn advance((cipher, hash): &mut Self::Lanes, finished: &mut Finished) -> bool {
        // SAFETY: the caller keeps the borrows alive.
        unsafe {
            cipher.advance(Signing::hand_on(hash, finished)) || hash.advance(Tag::deliver(finished))
        }
    }
}

/// A job that reverses [`CbcHmacSeal`]. It checks the tag first, and writes
/// nothing to the output unless the packet is authentic.
#[must_use = "a job does nothing until it is run"]
pub struct CbcHmacOpen<'a> {
    mac: &'a HmacKey,
    packet: InOut<'a>,
    trailer_len: usize,
    opening: Opening<'a>,
}

opaque_debug!(CbcHmacOpen<'_>);

impl<'a> CbcHmacOpen<'a> {
    /// Describes the job. `verdict` becomes [`Error::Forged`] at once, and `Ok` only when the
    /// packet has been authenticated and decrypted. The protocol must fix the tag's length.
    ///
    /// # Errors
    /// As for [`CbcHmacSeal::new`].
    #[inline]
    pub fn new(
        cipher: &'a AesKey,
        mac: &'a HmacKey,
        iv: [u8; 16],
        packet: impl Into<InOut<'a>>,
        header_len: usize,
        tag: &'a [u8],
        verdict: &'a mut Result<(), Error>,
    ) -> Result<Self, Error> {
        *verdict = Err(Error::Forged);
        let packet = packet.into();
        let span = packet.span;
        check_lengths(span, header_len)?;
        mac.hash().check_tag(tag.len())?;
        let opening = Opening { cipher, iv, span, header_len, tag, verdict, borrow: PhantomData };
        Ok(Self { mac, packet, trailer_len: 0, opening })
    }

    /// The reverse of [`CbcHmacSeal::with_trailer`], with the same errors.
    #[inline]
    pub fn with_trailer(self, len: usize) -> Result<Self, Error> {
        self.packet.check_trailer(len)?;
        Ok(Self { trailer_len: len, ..self })
    }

    /// Gives back the whole output buffer, and the verdict.
    #[inline]
    pub fn into_output(self) -> (&'a mut [u8], &'a mut Result<(), Error>) {
        // SAFETY: it was borrowed for `'a`, and the job is given up.
        (self.packet.into_output(), unsafe { &mut *self.opening.verdict })
    }

    /// # Safety
    /// The result is not used once the output has been written.
    #[inline]
    unsafe fn work(&self) -> HashWork<'a> {
        let Span { input, len, .. } = self.packet.span;
        // SAFETY: the job holds the borrow, and `with_trailer` checked that it reaches this far.
        HashWork::keyed(self.mac, unsafe { slice::from_raw_parts(input, len + self.trailer_len) })
    }
}

/// The check and the decryption that follow an HMAC.
#[derive(Clone, Copy)]
pub struct Opening<'a> {
    cipher: &'a AesKey,
    iv: Block,
    span: Span,
    header_len: usize,
    tag: &'a [u8],
    verdict: *mut Result<(), Error>,
    borrow: PhantomData<&'a mut Result<(), Error>>,
}

// SAFETY: its pointers stand for an `InOut` and a `&mut Result`.
unsafe impl Send for Opening<'_> {}
// SAFETY: the same.
unsafe impl Sync for Opening<'_> {}

impl Opening<'_> {
    /// # Safety
    /// The job has not given its buffers back.
    unsafe fn finish(&self, digest: &State) {
        let authentic = starts_with(&to_bytes(digest), self.tag);
        // SAFETY: the caller's promise, and `new` checked the lengths.
        unsafe {
            if authentic {
                self.cipher.decrypt_cbc_span(&self.iv, &pass_header(self.span, self.header_len));
            }
            *self.verdict = if authentic { Ok(()) } else { Err(Error::Forged) };
        }
    }

    /// What hash lanes do with a job that has ended.
    ///
    /// # Safety
    /// As for `finish`, for each job that it is called with.
    unsafe fn deliver(finished: &mut Finished) -> impl FnMut(&(Self, Ticket), &State) {
        |(opening, ticket), digest| {
            // SAFETY: the caller's promise.
            unsafe { opening.finish(digest) };
            finished.push(*ticket);
        }
    }
}

impl Job for CbcHmacOpen<'_> {}

impl<'a> Engine for CbcHmacOpen<'a> {
    type Lanes = HashLanes<(Opening<'a>, Ticket)>;

    #[inline]
    fn cost(&self) -> usize {
        HashWork::cost(self.packet.span.len)
    }

    unsafe fn run_alone(&self) {
        // SAFETY: the job holds the borrows.
        unsafe { self.opening.finish(&self.work().run_alone()) }
    }

    #[inline(always)]
    unsafe fn start(&self, lanes: &mut Self::Lanes, ticket: Ticket, finished: &mut Finished) {
        // SAFETY: the caller keeps the borrows alive.
        unsafe { lanes.start(&self.work(), (self.opening, ticket), Opening::deliver(finished)) }
    }

    unsafe fn advance(lanes: &mut Self::Lanes, finished: &mut Finished) -> bool {
        // SAFETY: the caller keeps the borrows alive.
        unsafe { lanes.advance(Opening::deliver(finished)) }
    }
}

#[inline]
fn check_lengths(packet: Span, header_len: usize) -> Result<(), Error> {
    Error::check_limit(packet.len)?;
    Error::check_room(packet.len, header_len)?;
    Error::check_whole(packet.len - header_len, BLOCK)
}

/// Copies the header to the output, unless it is there already. Returns what follows it.
///
/// # Safety
/// `packet` is live, and has that many bytes.
#[inline]
unsafe fn pass_header(packet: Span, header_len: usize) -> Span {
    if header_len > 0 && packet.input != packet.output {
        // SAFETY: the caller's promise; sides that are not equal do not overlap.
        unsafe { packet.input.copy_to_nonoverlapping(packet.output, header_len) };
    }
    packet.skip(header_len)
}
