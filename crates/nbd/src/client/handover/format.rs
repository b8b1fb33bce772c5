//! The first descriptor of a handover: a memfd with the device's shape and its connection's state.

use bdev::Info;
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{UNTOUCHED, Unanswered};
use crate::client::handshake::ExportParams;
use crate::wire::length;

const MAGIC: [u8; 8] = *b"VTNBDHO1";

/// The index of [`Header::usage`] among the file's words.
pub(super) const USAGE_WORD: usize = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SocketKind {
    Plain = 0,
    IdleTls = 1,
    /// A connection that cannot be used again, with changes that are unanswered or unflushed.
    Busy = 2,
}

/// The replies that are due, the unsent bytes and the received bytes follow the header.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Header {
    magic: [u8; 8],
    usage: U64,
    size: U64,
    block_size: U32,
    read_only: u8,
    kind: u8,
    export_flags: U16,
    export_size: U64,
    least: U32,
    most: U32,
    replies: U32,
    unsent: U32,
}

#[derive(FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct Reply {
    cookie: U64,
    data_len: U32,
}

#[derive(Debug, PartialEq)]
pub(super) struct Saved {
    pub(super) info: Info,
    pub(super) kind: SocketKind,
    pub(super) params: ExportParams,
    pub(super) unanswered: Unanswered,
}

impl Saved {
    pub(super) fn encode(&self) -> Vec<u8> {
        let Self { info, kind, params, unanswered: Unanswered { replies, unsent, received } } =
            self;
        let header = Header {
            magic: MAGIC,
            usage: UNTOUCHED.into(),
            size: info.size().into(),
            block_size: info.block_size().bytes().into(),
            read_only: info.read_only().into(),
            kind: *kind as u8,
            export_flags: params.flags.into(),
            export_size: params.size.into(),
            least: params.least.into(),
            most: params.most.into(),
            replies: length(replies.len()).get().into(),
            unsent: length(unsent.len()).get().into(),
        };
        let reply = |(&cookie, &len): (&u64, &usize)| Reply {
            cookie: cookie.into(),
            data_len: length(len).get().into(),
        };
        let replies: Vec<_> = replies.iter().map(reply).collect();
        [header.as_bytes(), replies.as_bytes(), unsent, received].concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let (header, rest) = Header::read_from_prefix(bytes).ok()?;
        (header.magic == MAGIC).then_some(())?;
        let count = header.replies.get() as usize;
        let (replies, rest) = <[Reply]>::ref_from_prefix_with_elems(rest, count).ok()?;
        let (unsent, received) = rest.split_at_checked(header.unsent.get() as usize)?;
        let info = Info::new(header.size.get(), header.block_size.get().try_into().ok()?).ok()?;
        let kinds = [SocketKind::Plain, SocketKind::IdleTls, SocketKind::Busy];
        let replies = replies.iter().map(|it| (it.cookie.get(), it.data_len.get() as usize));
        Some(Self {
            info: info.with_read_only(header.read_only != 0),
            kind: kinds.into_iter().find(|&kind| kind as u8 == header.kind)?,
            params: ExportParams {
                size: header.export_size.get(),
                flags: header.export_flags.get(),
                least: header.least.get(),
                most: header.most.get(),
            },
            unanswered: Unanswered {
                replies: replies.collect(),
                unsent: unsent.to_vec(),
                received: received.to_vec(),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use bdev::BlockSize;

    use super::*;

    #[test]
    fn version_1_never_changes() {
        let golden = [
            &b"VTNBDHO1"[..],
            &[0_u64, 8192].map(u64::to_le_bytes).concat(),
            b"\0\x10\0\0\x01\x02\x05\0",
            &9000_u64.to_le_bytes(),
            &[1_u32, 65536, 1, 3, 7, 0, 512].map(u32::to_le_bytes).concat(),
            b"outin",
        ]
        .concat();
        let saved = Saved {
            info: Info::new(8192, BlockSize::B4096).unwrap().with_read_only(true),
            kind: SocketKind::Busy,
            params: ExportParams { size: 9000, flags: 5, least: 1, most: 65536 },
            unanswered: Unanswered {
                replies: [(7, 512)].into(),
                unsent: b"out".into(),
                received: b"in".into(),
            },
        };
        assert_eq!(saved.encode(), golden);
        assert_eq!(Saved::decode(&golden), Some(saved));
        assert!((0..golden.len() - 2).all(|len| Saved::decode(&golden[..len]).is_none()));
    }
}
