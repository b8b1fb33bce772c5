//! The XDP program that hands each of an interface's queues to its socket.
//!
//! The program is six instructions, written out here so that the build needs no BPF compiler or
//! library.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use zerocopy::{Immutable, IntoBytes};

/// Commands and kinds, from `<linux/bpf.h>`.
const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const PROG_LOAD: u32 = 5;
const LINK_CREATE: u32 = 28;
const MAP_TYPE_XSKMAP: u32 = 17;
const PROG_TYPE_XDP: u32 = 6;
const ATTACH_XDP: u32 = 37;
const XDP_FLAGS_DRV_MODE: u32 = 4;

/// RFC 9669, 3.1.
#[derive(Clone, Copy, IntoBytes, Immutable)]
#[repr(C)]
struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

/// `return bpf_redirect_map(map, context->rx_queue_index, XDP_PASS);`
fn program(map: &OwnedFd) -> [Instruction; 6] {
    const LOAD_WORD: u8 = 0x61;
    const LOAD_WIDE: u8 = 0x18;
    const MOVE: u8 = 0xb7;
    const CALL: u8 = 0x85;
    const EXIT: u8 = 0x95;
    const IS_MAP_FD: u8 = 1;
    const RX_QUEUE_INDEX: i16 = 16;
    const XDP_PASS: i32 = 2;
    const REDIRECT_MAP: i32 = 51;
    let instruction = |opcode, to: u8, from: u8, offset, immediate| {
        let registers =
            if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
        Instruction { opcode, registers, offset, immediate }
    };
    [
        instruction(LOAD_WORD, 2, 1, RX_QUEUE_INDEX, 0),
        instruction(LOAD_WIDE, 1, IS_MAP_FD, 0, map.as_raw_fd()),
        instruction(0, 0, 0, 0, 0),
        instruction(MOVE, 3, 0, 0, XDP_PASS),
        instruction(CALL, 0, 0, 0, REDIRECT_MAP),
        instruction(EXIT, 0, 0, 0, 0),
    ]
}

/// The members of `union bpf_attr`, each as far as it is used.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct MapCreate {
    kind: u32,
    key_size: u32,
    value_size: u32,
    entries: u32,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct MapUpdate {
    map: [u32; 2],
    key: u64,
    value: u64,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct ProgramLoad {
    kind: u32,
    count: u32,
    instructions: u64,
    licence: u64,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct LinkCreate {
    program: u32,
    interface: u32,
    attach_type: u32,
    flags: u32,
}

fn address<T: ?Sized>(value: &T) -> u64 {
    std::ptr::from_ref(value).cast::<u8>().expose_provenance() as u64
}

/// The four commands here only read, and the kernel checks the addresses that it reads from.
fn call(command: u32, attributes: &(impl IntoBytes + Immutable)) -> io::Result<i32> {
    let bytes = attributes.as_bytes();
    // SAFETY: as above.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, bytes.as_ptr(), bytes.len()) };
    i32::try_from(result).ok().filter(|&result| result >= 0).ok_or_else(io::Error::last_os_error)
}

fn create(command: u32, attributes: &(impl IntoBytes + Immutable)) -> io::Result<OwnedFd> {
    // SAFETY: a command that creates returns a new descriptor.
    call(command, attributes).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Sends each queue of an interface to the socket at its place in `sockets`, until the descriptor
/// that this returns is closed. Unless the kernel `may_emulate` XDP, the driver must have it.
pub(super) fn redirect(
    interface: u32,
    sockets: &[&OwnedFd],
    may_emulate: bool,
) -> io::Result<OwnedFd> {
    let number = |fd: &OwnedFd| fd.as_raw_fd().cast_unsigned();
    let entries = u32::try_from(sockets.len()).map_err(io::Error::other)?;
    let map = create(
        MAP_CREATE,
        &MapCreate { kind: MAP_TYPE_XSKMAP, key_size: 4, value_size: 4, entries },
    )?;
    for (queue, socket) in (0_u32..).zip(sockets) {
        let socket = number(socket);
        let update =
            MapUpdate { map: [number(&map), 0], key: address(&queue), value: address(&socket) };
        call(MAP_UPDATE_ELEM, &update)?;
    }
    let code = program(&map);
    let (instructions, licence) = (address(&code), address(c"Apache-2.0".to_bytes_with_nul()));
    let program =
        create(PROG_LOAD, &ProgramLoad { kind: PROG_TYPE_XDP, count: 6, instructions, licence })?;
    let flags = if may_emulate { 0 } else { XDP_FLAGS_DRV_MODE };
    create(
        LINK_CREATE,
        &LinkCreate { program: number(&program), interface, attach_type: ATTACH_XDP, flags },
    )
}
