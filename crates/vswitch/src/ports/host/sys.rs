//! The system calls that have no safe wrapper elsewhere.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::{io, mem, ptr};

use arrayvec::ArrayVec;
use guest_mem::Span;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::OpenError;

/// The most buffers in one call (`IOV_MAX`).
const MAX_IOVECS: usize = 1024;

/// The most frames that one call receives.
pub(super) const BATCH: usize = 16;

pub(crate) fn check<T: Default + PartialOrd>(result: T) -> io::Result<T> {
    if result < T::default() { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// An interface's name, with its terminator.
#[derive(Clone, Copy, Debug)]
pub(super) struct Name([u8; libc::IFNAMSIZ]);

impl Name {
    pub(super) fn new(text: &str) -> Result<Self, OpenError> {
        // The kernel would put a number in place of "%d", and ignore what follows a colon.
        let is_refused = |c: char| c.is_whitespace() || c.is_control() || "/:%".contains(c);
        let mut name = [0; libc::IFNAMSIZ];
        if text.len() >= name.len() || ["", ".", ".."].contains(&text) || text.contains(is_refused)
        {
            return Err(OpenError::Name(text.into()));
        }
        name[..text.len()].copy_from_slice(text.as_bytes());
        Ok(Self(name))
    }
}

/// `struct ifreq`.
#[repr(C, align(8))]
struct Request {
    name: [u8; libc::IFNAMSIZ],
    value: [u8; 24],
}

/// The ioctls whose `struct ifreq` holds no pointer.
#[derive(Clone, Copy)]
pub(super) enum Ioctl {
    GetFlags,
    SetFlags,
    GetMtu,
    SetMtu,
    GetAddress,
    GetTap,
    SetTap,
}

/// Makes a request that holds `value`, and returns what it then holds.
pub(super) fn ioctl<T>(fd: impl AsFd, ioctl: Ioctl, name: Name, mut value: T) -> io::Result<T>
where
    T: FromBytes + IntoBytes,
{
    let number = match ioctl {
        Ioctl::GetFlags => libc::SIOCGIFFLAGS as libc::Ioctl,
        Ioctl::SetFlags => libc::SIOCSIFFLAGS as libc::Ioctl,
        Ioctl::GetMtu => libc::SIOCGIFMTU as libc::Ioctl,
        Ioctl::SetMtu => libc::SIOCSIFMTU as libc::Ioctl,
        Ioctl::GetAddress => libc::SIOCGIFHWADDR as libc::Ioctl,
        Ioctl::GetTap => libc::TUNGETIFF,
        Ioctl::SetTap => libc::TUNSETIFF,
    };
    let (mut request, bytes) = (Request { name: name.0, value: [0; 24] }, value.as_mut_bytes());
    request.value[..bytes.len()].copy_from_slice(bytes);
    // SAFETY: each of these touches only the request, which has the kernel's size.
    check(unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), number, &raw mut request) })?;
    bytes.copy_from_slice(&request.value[..bytes.len()]);
    Ok(value)
}

/// Questions to an interface's driver (`<linux/ethtool.h>`).
#[derive(Clone, Copy)]
pub(super) enum Ethtool {
    DriverInfo = 0x03,
    Flags = 0x25,
    Channels = 0x3c,
}

/// The answer's 32-bit fields, after the command.
pub(super) fn ethtool(socket: impl AsFd, name: Name, question: Ethtool) -> io::Result<[u32; 63]> {
    let mut fields = [0_u32; 64];
    fields[0] = question as u32;
    let mut request = Request { name: name.0, value: [0; 24] };
    let address = fields.as_mut_ptr().expose_provenance().to_ne_bytes();
    request.value[..address.len()].copy_from_slice(&address);
    let number = libc::SIOCETHTOOL as libc::Ioctl;
    // SAFETY: the longest of these answers has 196 bytes.
    check(unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), number, &raw mut request) })?;
    let [_, answer @ ..] = fields;
    Ok(answer)
}

/// Has a TAP device put a little-endian header of `header_len` bytes before each frame, and send
/// frames with these `offloads` left undone.
pub(super) fn set_up_tap(tap: impl AsFd, header_len: c_int, offloads: u32) -> io::Result<()> {
    let (fd, little_endian): (_, c_int) = (tap.as_fd().as_raw_fd(), 1);
    // SAFETY: the first two read one integer, and the third takes a number.
    unsafe {
        check(libc::ioctl(fd, libc::TUNSETVNETHDRSZ, &raw const header_len))?;
        check(libc::ioctl(fd, libc::TUNSETVNETLE, &raw const little_endian))?;
        check(libc::ioctl(fd, libc::TUNSETOFFLOAD, libc::c_ulong::from(offloads))).map(drop)
    }
}

#[expect(clippy::cast_possible_truncation, reason = "these are small structures")]
pub(crate) const fn length_of<T>() -> libc::socklen_t {
    size_of::<T>() as libc::socklen_t
}

fn set_packet_option<T>(socket: impl AsFd, option: c_int, value: &T) -> io::Result<()> {
    let (fd, value) = (socket.as_fd().as_raw_fd(), ptr::from_ref(value).cast());
    // SAFETY: the kernel reads at most that many bytes.
    check(unsafe { libc::setsockopt(fd, libc::SOL_PACKET, option, value, length_of::<T>()) })
        .map(drop)
}

pub(super) fn enable_packet_option(socket: impl AsFd, option: c_int) -> io::Result<()> {
    set_packet_option::<c_int>(socket, option, &1)
}

/// Keeps an interface promiscuous for as long as a packet socket is open.
#[expect(clippy::cast_possible_truncation, reason = "the constant is 1")]
pub(super) fn make_promiscuous(socket: impl AsFd, index: u32) -> io::Result<()> {
    let request = libc::packet_mreq {
        mr_ifindex: index.cast_signed(),
        mr_type: libc::PACKET_MR_PROMISC as u16,
        mr_alen: 0,
        mr_address: [0; 8],
    };
    set_packet_option(socket, libc::PACKET_ADD_MEMBERSHIP, &request)
}

/// Gives a packet socket all frames of an interface.
#[expect(clippy::cast_possible_truncation, reason = "the constants are small")]
pub(super) fn bind_packet(socket: impl AsFd, index: u32) -> io::Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: index.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let (fd, len) = (socket.as_fd().as_raw_fd(), length_of::<libc::sockaddr_ll>());
    // SAFETY: the kernel reads at most that many bytes.
    check(unsafe { libc::bind(fd, (&raw const address).cast(), len) }).map(drop)
}

/// The frames that a packet socket had no room for, since the last call.
pub(super) fn packet_drops(socket: impl AsFd) -> io::Result<u32> {
    let mut stats = libc::tpacket_stats { tp_packets: 0, tp_drops: 0 };
    let (fd, mut len) = (socket.as_fd().as_raw_fd(), length_of::<libc::tpacket_stats>());
    let (level, option) = (libc::SOL_PACKET, libc::PACKET_STATISTICS);
    // SAFETY: the kernel writes at most `len` bytes.
    check(unsafe { libc::getsockopt(fd, level, option, (&raw mut stats).cast(), &raw mut len) })?;
    Ok(stats.tp_drops)
}

/// Writes one frame, of which `spans` may be in a guest's memory.
pub(super) fn write_frame<'a>(
    fd: impl AsFd,
    slices: [&[u8]; 2],
    spans: impl Iterator<Item = Span<'a>>,
) -> io::Result<()> {
    let mut iovecs = ArrayVec::<_, MAX_IOVECS>::new();
    let own =
        slices.map(|s| libc::iovec { iov_base: s.as_ptr().cast_mut().cast(), iov_len: s.len() });
    for iovec in own.into_iter().chain(spans.map(Span::as_iovec)) {
        iovecs.try_push(iovec).map_err(|_| io::Error::from_raw_os_error(libc::EMSGSIZE))?;
    }
    let count = c_int::try_from(iovecs.len()).unwrap_or(c_int::MAX);
    // SAFETY: the kernel only reads the buffers, all of which outlive the call.
    check(unsafe { libc::writev(fd.as_fd().as_raw_fd(), iovecs.as_ptr(), count) }).map(drop)
}

/// A frame from a packet socket.
#[derive(Clone, Copy)]
pub(super) struct Received {
    /// The frame's length, which is over the buffer's if the frame was cut short.
    pub(super) len: usize,
    /// The EtherType and value of a tag that the kernel took out.
    pub(super) tag: Option<[u16; 2]>,
}

/// A control message with a `struct tpacket_auxdata`.
#[derive(FromBytes)]
#[repr(C)]
struct AuxData {
    message_len: usize,
    level: c_int,
    kind: c_int,
    status: u32,
    lengths: [u32; 2],
    offsets: [u16; 2],
    tag: u16,
    tag_type: u16,
}

/// Receives a frame into each of up to [`BATCH`] buffers, without waiting.
pub(super) fn receive_frames<'a>(
    socket: impl AsFd,
    buffers: impl Iterator<Item = &'a mut [u8]>,
) -> io::Result<ArrayVec<Received, BATCH>> {
    let mut iovecs: ArrayVec<_, BATCH> =
        buffers.take(BATCH).map(|b| Span::from(b).as_iovec()).collect();
    let mut extras = <[AuxData; BATCH]>::new_zeroed();
    // SAFETY: all zeros is a valid `mmsghdr`.
    let mut messages: [libc::mmsghdr; BATCH] = unsafe { mem::zeroed() };
    for ((message, iovec), extra) in messages.iter_mut().zip(&mut iovecs).zip(&mut extras) {
        let header = &mut message.msg_hdr;
        (header.msg_iov, header.msg_iovlen) = (iovec, 1);
        header.msg_control = ptr::from_mut(extra).cast();
        header.msg_controllen = length_of::<AuxData>() as _;
    }
    let (fd, count) = (socket.as_fd().as_raw_fd(), u32::try_from(iovecs.len()).unwrap_or(0));
    let flags = libc::MSG_DONTWAIT | libc::MSG_TRUNC;
    // SAFETY: the first `count` messages point to buffers that are borrowed for the call.
    let count = check(unsafe {
        libc::recvmmsg(fd, messages.as_mut_ptr(), count, flags as _, ptr::null_mut())
    })?;
    let describe = |(message, extra): (&libc::mmsghdr, &AuxData)| {
        let has_tag =
            extra.kind == libc::PACKET_AUXDATA && extra.status & libc::TP_STATUS_VLAN_VALID != 0;
        Received {
            len: message.msg_len as usize,
            tag: has_tag.then_some([extra.tag_type, extra.tag]),
        }
    };
    Ok(messages.iter().zip(&extras).take(count.cast_unsigned() as usize).map(describe).collect())
}
