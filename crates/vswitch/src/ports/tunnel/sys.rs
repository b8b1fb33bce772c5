//! The socket calls that have no safe wrapper elsewhere: those with UDP's GSO and GRO (`udp(7)`).

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::{mem, ptr};

use arrayvec::ArrayVec;
use guest_mem::Span;
use rustix::net::SocketAddrAny;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::frame::BURST;
use crate::host::sys::{check, length_of};

/// The most messages that one call receives.
pub(super) const BATCH: usize = 32;

pub(super) fn set_option(fd: impl AsFd, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let (fd, value) = (fd.as_fd().as_raw_fd(), (&raw const value).cast());
    // SAFETY: the kernel reads at most that many bytes.
    check(unsafe { libc::setsockopt(fd, level, name, value, length_of::<c_int>()) }).map(drop)
}

/// Bytes from the kernel's generator, which gives up to 256 in one piece.
pub(super) fn fill_randomly(bytes: &mut [u8]) -> io::Result<()> {
    // SAFETY: the kernel writes at most that many bytes.
    let count = check(unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) })?;
    if count.cast_unsigned() == bytes.len() { Ok(()) } else { Err(io::ErrorKind::Other.into()) }
}

/// A control message with one small value.
#[derive(FromBytes)]
#[repr(C)]
struct Control<T> {
    len: usize,
    level: c_int,
    kind: c_int,
    value: T,
}

/// One datagram, or several for the kernel to cut apart.
pub(super) struct Message<'a> {
    pub(super) parts: &'a [IoSlice<'a>],
    /// The length of each datagram but the last, if there are several.
    pub(super) segment: Option<u16>,
}

/// Sends up to [`BURST`] messages without waiting. Returns how many went, or why the first did not.
pub(super) fn send<'a>(
    socket: impl AsFd,
    to: &SocketAddrAny,
    messages: impl Iterator<Item = Message<'a>>,
) -> io::Result<usize> {
    let mut controls = ArrayVec::<Control<u16>, BURST>::new();
    let mut headers = ArrayVec::<libc::mmsghdr, BURST>::new();
    for Message { parts, segment } in messages.take(BURST) {
        // SAFETY: all zeros is a valid `mmsghdr`.
        let mut message: libc::mmsghdr = unsafe { mem::zeroed() };
        let header = &mut message.msg_hdr;
        (header.msg_name, header.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.addr_len());
        (header.msg_iov, header.msg_iovlen) = (parts.as_ptr().cast_mut().cast(), parts.len() as _);
        if segment.is_some() {
            header.msg_controllen = length_of::<Control<u16>>() as _;
        }
        headers.push(message);
        controls.push(Control {
            len: mem::offset_of!(Control<u16>, value) + size_of::<u16>(),
            level: libc::SOL_UDP,
            kind: libc::UDP_SEGMENT,
            value: segment.unwrap_or(0),
        });
    }
    for (message, control) in headers.iter_mut().zip(&mut controls) {
        message.msg_hdr.msg_control = ptr::from_mut(control).cast();
    }
    let (fd, count) = (socket.as_fd().as_raw_fd(), u32::try_from(headers.len()).unwrap_or(0));
    // SAFETY: an `IoSlice` is an `iovec`, and the kernel only reads what the headers point to, all
    // of which outlives the call.
    let sent = unsafe { libc::sendmmsg(fd, headers.as_mut_ptr(), count, libc::MSG_DONTWAIT as _) };
    Ok(check(sent)?.cast_unsigned() as usize)
}

/// One datagram, or several from one sender that the kernel has put end to end.
pub(super) struct Received {
    pub(super) from: IpAddr,
    pub(super) len: usize,
    /// The length of each datagram but the last.
    pub(super) segment: usize,
    /// The messages that the socket has ever had no room for, if there are any.
    pub(super) drops: Option<u32>,
}

/// `struct sockaddr_in6`, or in its first half `struct sockaddr_in`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Name {
    family: libc::sa_family_t,
    port: u16,
    v4: [u8; 4],
    v6: [u8; 16],
    scope: u32,
}

/// Receives a message into each of up to [`BATCH`] buffers, without waiting.
pub(super) fn receive<'a>(
    socket: impl AsFd,
    buffers: impl Iterator<Item = &'a mut [u8]>,
) -> io::Result<ArrayVec<Received, BATCH>> {
    let mut iovecs: ArrayVec<_, BATCH> =
        buffers.take(BATCH).map(|buffer| Span::from(buffer).as_iovec()).collect();
    let mut extras = <[(Name, [Control<u32>; 2]); BATCH]>::new_zeroed();
    // SAFETY: all zeros is a valid `mmsghdr`.
    let mut messages: [libc::mmsghdr; BATCH] = unsafe { mem::zeroed() };
    for ((message, iovec), extra) in messages.iter_mut().zip(&mut iovecs).zip(&mut extras) {
        let header = &mut message.msg_hdr;
        (header.msg_iov, header.msg_iovlen) = (iovec, 1);
        (header.msg_name, header.msg_namelen) = ((&raw mut extra.0).cast(), length_of::<Name>());
        header.msg_control = (&raw mut extra.1).cast();
        header.msg_controllen = length_of::<[Control<u32>; 2]>() as _;
    }
    let (fd, count) = (socket.as_fd().as_raw_fd(), u32::try_from(iovecs.len()).unwrap_or(0));
    // SAFETY: the first `count` messages point to buffers that are borrowed for the call, and for
    // which any bytes are valid.
    let count = check(unsafe {
        libc::recvmmsg(fd, messages.as_mut_ptr(), count, libc::MSG_DONTWAIT as _, ptr::null_mut())
    })?;
    let describe = |(message, (name, controls)): (&libc::mmsghdr, &(Name, [Control<u32>; 2]))| {
        let find = |wanted| controls.iter().find(|c| (c.level, c.kind) == wanted).map(|c| c.value);
        let is_v4 = c_int::from(name.family) == libc::AF_INET;
        Received {
            from: if is_v4 { name.v4.into() } else { name.v6.into() },
            len: message.msg_len as usize,
            segment: find((libc::SOL_UDP, libc::UDP_GRO)).unwrap_or(message.msg_len) as usize,
            drops: find((libc::SOL_SOCKET, libc::SO_RXQ_OVFL)),
        }
    };
    Ok(messages.iter().zip(&extras).take(count.cast_unsigned() as usize).map(describe).collect())
}
