//! Requests to the kernel's routing socket (`rtnetlink(7)`).

pub(crate) mod filter;
pub(crate) mod link;

use std::io;

use netlink_packet_core::{
    DefaultMessage, DefaultNla, Emitable, NLM_F_ACK, NLM_F_REQUEST, NetlinkHeader, NetlinkMessage,
    NetlinkPayload, Nla, NlasIterator,
};
use rustix::io::retry_on_intr;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::FromBytes;

/// Messages in a datagram start at multiples of this.
const ALIGNMENT: usize = 4;

/// Sends one request, and returns the payloads that come before its acknowledgement or its end.
fn ask(kind: u16, flags: u16, payload: Vec<u8>) -> io::Result<Vec<Vec<u8>>> {
    let (family, kind_of_socket) = (AddressFamily::NETLINK, SocketType::RAW);
    let socket = rustix::net::socket_with(family, kind_of_socket, SocketFlags::CLOEXEC, None)?;
    let header = NetlinkHeader::new(NLM_F_REQUEST | NLM_F_ACK | flags, 1, 0);
    let mut request = Vec::new();
    let message = NetlinkMessage::new(header, DefaultMessage::new(kind, payload).into());
    message.emit(&mut request).map_err(io::Error::other)?;
    retry_on_intr(|| rustix::net::send(&socket, &request, SendFlags::empty()))?;

    let mut replies = Vec::new();
    loop {
        let peek = RecvFlags::PEEK | RecvFlags::TRUNC;
        let (_, len) = retry_on_intr(|| rustix::net::recv(&socket, &mut [0_u8; 0], peek))?;
        let mut datagram = vec![0; len];
        retry_on_intr(|| rustix::net::recv(&socket, &mut datagram[..], RecvFlags::empty()))?;
        let mut rest = &datagram[..];
        while !rest.is_empty() {
            let reply =
                NetlinkMessage::<DefaultMessage>::deserialize(rest).map_err(io::Error::other)?;
            let len = (reply.header.length as usize).next_multiple_of(ALIGNMENT);
            rest = rest.get(len..).unwrap_or_default();
            match reply.payload {
                NetlinkPayload::InnerMessage(inner) => replies.push(inner.payload().to_vec()),
                NetlinkPayload::Error(error) if !error.is_ack() => return Err(error.to_io()),
                NetlinkPayload::Error(_) | NetlinkPayload::Done(_) => return Ok(replies),
                _ => {}
            }
        }
    }
}

fn attribute(kind: u16, value: &[u8]) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    Nla::emit(&DefaultNla::new(kind, value.to_vec()), &mut bytes).map_err(io::Error::other)?;
    Ok(bytes)
}

/// The values of the attributes of this `kind` in `bytes`.
fn values(bytes: &[u8], kind: u16) -> io::Result<Vec<&[u8]>> {
    let all = NlasIterator::new(bytes).map_err(io::Error::other)?;
    Ok(all.filter(|nla| nla.kind_bare() == kind).map(|nla| nla.value()).collect())
}

/// The first attribute of this `kind`, if it is long enough to be a `T`.
fn value<T: FromBytes>(bytes: &[u8], kind: u16) -> io::Result<Option<T>> {
    Ok(values(bytes, kind)?.first().and_then(|value| Some(T::read_from_prefix(value).ok()?.0)))
}

/// A message's fixed header, and its attributes.
fn split<T: FromBytes>(message: &[u8]) -> io::Result<(T, &[u8])> {
    T::read_from_prefix(message).map_err(|_| io::ErrorKind::InvalidData.into())
}
