//! The further addresses that an interface receives, as `bridge fdb` shows them with `self`.

use std::io;

use libc::{NDA_LLADDR, NTF_SELF, NUD_PERMANENT, RTM_DELNEIGH, RTM_GETNEIGH, RTM_NEWNEIGH};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_DUMP};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{ask, attribute, split, value};

const AF_BRIDGE: u8 = 7;

/// `ndmsg`, of `linux/neighbour.h`.
#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Header {
    family: u8,
    padding: [u8; 3],
    index: u32,
    state: u16,
    flags: u8,
    kind: u8,
}

pub(crate) fn list(index: u32) -> io::Result<Vec<[u8; 6]>> {
    // The kernel keeps to one interface only if the request is as long as an `ifinfomsg`.
    let header = Header { family: AF_BRIDGE, index, ..Header::default() };
    let mut addresses = Vec::new();
    for reply in ask(RTM_GETNEIGH, NLM_F_DUMP, [header.as_bytes(), &[0; 4]].concat())? {
        let (entry, attributes) = split::<Header>(&reply)?;
        if entry.index == index && entry.flags & NTF_SELF != 0 {
            addresses.extend(value::<[u8; 6]>(attributes, NDA_LLADDR)?);
        }
    }
    Ok(addresses)
}

pub(crate) fn set(index: u32, address: [u8; 6], accept: bool) -> io::Result<()> {
    let (family, state, flags) = (AF_BRIDGE, NUD_PERMANENT, NTF_SELF);
    let header = Header { family, index, state, flags, ..Header::default() };
    let request = [header.as_bytes(), &attribute(NDA_LLADDR, &address)?].concat();
    let (kind, flags) = if accept { (RTM_NEWNEIGH, NLM_F_CREATE) } else { (RTM_DELNEIGH, 0) };
    ask(kind, flags, request).map(drop)
}
