//! The messages of the protocol. The specification, the NBD project's `doc/proto.md`, has headings and no section
//! numbers, so those are quoted.

use std::ops::Range;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(crate) const PORT: u16 = 10809;

/// "Conventions": the most bytes in a name or a message.
pub(crate) const MAX_STRING: usize = 4096;

/// "Size constraints": what a peer that has not been told otherwise may send or ask for.
pub(crate) const MAX_PAYLOAD: u32 = 32 << 20;

pub(crate) mod magic {
    pub(crate) const GREETING: u64 = u64::from_be_bytes(*b"NBDMAGIC");
    pub(crate) const OPTION: u64 = u64::from_be_bytes(*b"IHAVEOPT");
    pub(crate) const OPTION_REPLY: u64 = 0x0003_e889_0455_65a9;
    pub(crate) const REQUEST: u32 = 0x2560_9513;
    pub(crate) const SIMPLE_REPLY: u32 = 0x6744_6698;
    pub(crate) const CHUNK: u32 = 0x668e_33ef;
}

/// "Handshake flags", which are also the "Client flags".
pub(crate) mod handshake {
    pub(crate) const FIXED_NEWSTYLE: u16 = 1 << 0;
    pub(crate) const NO_ZEROES: u16 = 1 << 1;
    /// The zeros that follow the answer to `EXPORT_NAME`, unless both sides have `NO_ZEROES`.
    pub(crate) const PADDING: usize = 124;
}

/// "Transmission flags".
pub(crate) mod can {
    pub(crate) const HAS_FLAGS: u16 = 1 << 0;
    pub(crate) const READ_ONLY: u16 = 1 << 1;
    pub(crate) const FLUSH: u16 = 1 << 2;
    pub(crate) const FUA: u16 = 1 << 3;
    pub(crate) const TRIM: u16 = 1 << 5;
    pub(crate) const WRITE_ZEROES: u16 = 1 << 6;
    pub(crate) const DF: u16 = 1 << 7;
    pub(crate) const MULTI_CONN: u16 = 1 << 8;
}

/// "Option types".
pub(crate) mod option {
    pub(crate) const EXPORT_NAME: u32 = 1;
    pub(crate) const ABORT: u32 = 2;
    pub(crate) const LIST: u32 = 3;
    pub(crate) const STARTTLS: u32 = 5;
    pub(crate) const INFO: u32 = 6;
    pub(crate) const GO: u32 = 7;
    pub(crate) const STRUCTURED_REPLY: u32 = 8;
    pub(crate) const LIST_META_CONTEXT: u32 = 9;
    pub(crate) const SET_META_CONTEXT: u32 = 10;
}

/// "Option reply types".
pub(crate) mod answer {
    pub(crate) const ACK: u32 = 1;
    pub(crate) const SERVER: u32 = 2;
    pub(crate) const INFO: u32 = 3;
    pub(crate) const META_CONTEXT: u32 = 4;
    pub(crate) const ERROR: u32 = 1 << 31;
    pub(crate) const UNSUPPORTED: u32 = ERROR | 1;
    pub(crate) const POLICY: u32 = ERROR | 2;
    pub(crate) const INVALID: u32 = ERROR | 3;
    pub(crate) const TLS_REQUIRED: u32 = ERROR | 5;
    pub(crate) const UNKNOWN: u32 = ERROR | 6;
    pub(crate) const TOO_BIG: u32 = ERROR | 9;
}

/// The types of `NBD_REP_INFO`.
pub(crate) mod info {
    pub(crate) const EXPORT: u16 = 0;
    pub(crate) const BLOCK_SIZE: u16 = 3;
}

/// "Request types".
pub(crate) mod command {
    pub(crate) const READ: u16 = 0;
    pub(crate) const WRITE: u16 = 1;
    pub(crate) const DISCONNECT: u16 = 2;
    pub(crate) const FLUSH: u16 = 3;
    pub(crate) const TRIM: u16 = 4;
    pub(crate) const WRITE_ZEROES: u16 = 6;
    pub(crate) const BLOCK_STATUS: u16 = 7;
}

/// "Command flags".
pub(crate) mod flag {
    pub(crate) const FUA: u16 = 1 << 0;
    pub(crate) const NO_HOLE: u16 = 1 << 1;
    pub(crate) const DF: u16 = 1 << 2;
    pub(crate) const REQ_ONE: u16 = 1 << 3;
}

/// "Structured reply flags" and "Structured reply types".
pub(crate) mod chunk {
    pub(crate) const DONE: u16 = 1 << 0;
    pub(crate) const NONE: u16 = 0;
    pub(crate) const OFFSET_DATA: u16 = 1;
    pub(crate) const BLOCK_STATUS: u16 = 5;
    pub(crate) const ERROR: u16 = 1 << 15 | 1;
}

/// The flags of the contexts `base:allocation` and, in QEMU's `docs/interop/nbd.rst`,
/// `qemu:dirty-bitmap:`.
pub(crate) mod state {
    pub(crate) const HOLE: u32 = 1 << 0;
    pub(crate) const ZERO: u32 = 1 << 1;
    pub(crate) const DIRTY: u32 = 1 << 0;
}

/// "Error values".
pub(crate) mod errno {
    pub(crate) const PERM: u32 = 1;
    pub(crate) const IO: u32 = 5;
    pub(crate) const INVAL: u32 = 22;
    pub(crate) const NOSPC: u32 = 28;
    pub(crate) const SHUTDOWN: u32 = 108;
}

macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),+ })+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
        #[repr(C)]
        pub(crate) struct $name { $(pub(crate) $field: $type),+ }
    )+};
}

messages! {
    /// "Newstyle negotiation".
    Greeting { magic: U64, style: U64, flags: U16 }
    /// "Newstyle negotiation": what the client sends before an option's data.
    OptionHeader { magic: U64, option: U32, len: U32 }
    /// "Fixed newstyle negotiation".
    OptionReply { magic: U64, option: U32, answer: U32, len: U32 }
    /// `NBD_INFO_EXPORT`, and the answer to `EXPORT_NAME`.
    ExportInfo { size: U64, flags: U16 }
    /// `NBD_INFO_BLOCK_SIZE`.
    BlockSizes { least: U32, preferred: U32, most: U32 }
    /// "Request message".
    Header { magic: U32, flags: U16, command: U16, cookie: U64, offset: U64, len: U32 }
    /// "Simple reply message".
    SimpleReply { magic: U32, error: U32, cookie: U64 }
    /// "Structured reply chunk message".
    ChunkHeader { magic: U32, flags: U16, kind: U16, cookie: U64, len: U32 }
    /// One run in `NBD_REPLY_TYPE_BLOCK_STATUS`.
    Descriptor { len: U32, flags: U32 }
}

/// A request, less its cookie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Order {
    pub(crate) command: u16,
    pub(crate) flags: u16,
    pub(crate) offset: u64,
    pub(crate) len: u32,
}

impl Order {
    pub(crate) const FLUSH: Self = Self { command: command::FLUSH, flags: 0, offset: 0, len: 0 };

    #[inline]
    pub(crate) fn header(self, cookie: u64) -> Header {
        Header {
            magic: magic::REQUEST.into(),
            flags: self.flags.into(),
            command: self.command.into(),
            cookie: cookie.into(),
            offset: self.offset.into(),
            len: self.len.into(),
        }
    }

    /// The bytes of the disk that the request covers.
    #[inline]
    pub(crate) fn range(self) -> Range<u64> {
        self.offset..self.offset + u64::from(self.len)
    }

    /// Whether the request is a write, a zeroing or a discard.
    #[inline]
    pub(crate) fn is_change(self) -> bool {
        matches!(self.command, command::WRITE | command::WRITE_ZEROES | command::TRIM)
    }

    /// The bytes that follow the request's header.
    #[inline]
    pub(crate) fn payload(self) -> usize {
        if self.command == command::WRITE { self.len as usize } else { 0 }
    }

    /// The bytes that follow the header of a reply that reports success.
    #[inline]
    pub(crate) fn yields(self) -> usize {
        if self.command == command::READ { self.len as usize } else { 0 }
    }
}

impl From<Header> for Order {
    fn from(header: Header) -> Self {
        let Header { command, flags, offset, len, .. } = header;
        Self { command: command.get(), flags: flags.get(), offset: offset.get(), len: len.get() }
    }
}

/// The length of something that is bounded by [`MAX_PAYLOAD`].
#[inline]
pub(crate) fn length(bytes: usize) -> U32 {
    u32::try_from(bytes).unwrap_or(u32::MAX).into()
}
