//! Whole vhost-user sessions with a disk: messages, descriptors, and a guest that acts between them.
//!
//! Replies are whole and answer requests in order, the next front end is served, and the device stops.

use std::io::Read;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bdev::{BlockSize, Ram};
use vhost_target::{Blk, Endpoint};

use crate::front_end::{self, CORES, MEMORY, VERSION_1, eventfd, memfd, message, send, words};
use crate::input::{Input, piece};

/// Steps that are no request.
const POKE: u8 = 255;
const RAW: u8 = 254;
const SHRINK: u8 = 253;
/// Few enough for their replies to fit the socket's buffer.
const MAX_STEPS: usize = 64;

pub(crate) fn run(mut input: Input<'_>) {
    let (_folder, path, listener) = front_end::listen();
    let disk = Arc::new(Ram::new(1 << 20, BlockSize::B512).unwrap());
    let server = Blk::new(disk).serve("fuzz", &CORES, Endpoint::Listen(listener)).unwrap();
    let mut socket = UnixStream::connect(&path).unwrap();
    let (memory, log, kick, call) = (memfd(MEMORY), memfd(MEMORY), eventfd(), eventfd());
    let (channel, _peer) = UnixStream::pair().unwrap();
    let all = [memory.as_fd(), log.as_fd(), kick.as_fd(), call.as_fd(), channel.as_fd()];
    let (mut asked, mut is_framed) = (Vec::new(), true);
    for _ in 0..MAX_STEPS {
        let Some(request) = input.step() else { break };
        let (flags, which, payload) = (input.byte(), input.byte(), input.piece());
        let file = if which & 1 == 0 { &memory } else { &log };
        match request {
            POKE => {
                file.write_all_at(payload, u64::from(flags) << 8).unwrap();
                front_end::ring(&kick);
            }
            SHRINK => file.set_len(u64::from(flags) << 12).unwrap(),
            RAW => is_framed &= !send(&socket, payload, &[]),
            _ => {
                let fds: Vec<_> = (0..5).filter(|n| which >> n & 1 == 1).map(|n| all[n]).collect();
                asked.push(u32::from(request));
                send(&socket, &message(request, flags, payload), &fds);
            }
        }
    }
    // Both fail if the back end has hung up, as it may.
    let mut replies = Vec::new();
    let _ = socket.shutdown(Shutdown::Write);
    let _ = socket.read_to_end(&mut replies);
    let (mut replies, mut asked) = (Input(&replies), asked.into_iter());
    while !replies.0.is_empty() {
        let [request, flags, size] = [(); 3].map(|()| u32::from_ne_bytes(replies.array()));
        assert_eq!((flags, replies.take(size as usize).len()), (5, size as usize));
        assert!(!is_framed || asked.any(|asked| asked == request), "{request} was not asked");
    }
    // A connection that comes while the last is being cleared away may be turned down.
    let is_served = || {
        let mut next = UnixStream::connect(&path).unwrap();
        send(&next, &message(1, 1, &[]), &[]) && next.read_exact(&mut [0; 20]).is_ok()
    };
    while !is_served() {
        std::thread::yield_now();
    }
    server.stop().unwrap();
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let step = |request, flags, fds, payload: &[u64]| {
        [vec![request, flags, fds], piece(&words(payload))].concat()
    };
    let size = MEMORY as u64;
    let session = |layout: u64| {
        let (first, second) = match layout & driver::PACKED {
            0 => (1 << 32 | 1 << 48, 2 << 32),
            _ => (0x81 << 48, 0x82 << 48),
        };
        [
            step(1, 1, 0, &[]),
            step(15, 1, 0, &[]),
            step(16, 1, 0, &[0xb22b]),
            step(2, 9, 0, &[VERSION_1 | 1 << 30 | layout]),
            step(21, 9, 16, &[]),
            step(24, 1, 0, &[12 << 32, 0, 0]),
            step(31, 1, 0, &[0, 0, 1 | 8 << 16]),
            step(32, 9, 2, &[size, 0, 1 | 8 << 16]),
            step(5, 9, 1, &[1, 0, size, 0, 0]),
            step(8, 9, 0, &[8 << 32]),
            step(10, 9, 0, &[if layout & driver::PACKED == 0 { 0 } else { 0x8000_8000 << 32 }]),
            step(9, 9, 0, &[0, 0x1000, 0x3000, 0x2000, 0x3000]),
            step(POKE, 0x10, 0, &[0x4000, 16 | first, 0x5000, 513 | second]),
            step(POKE, 0x20, 0, &[1 << 16]),
            step(13, 9, 8, &[0]),
            step(12, 9, 4, &[0]),
            step(18, 9, 0, &[1 << 32]),
            step(37, 9, 2, &[0, size, size, size, 0]),
            step(38, 9, 0, &[0, size, size, size, 0]),
            step(6, 1, 2, &[4096, 1 << 16]),
            step(2, 9, 0, &[VERSION_1 | 1 << 30 | 1 << 26 | layout]),
            step(11, 1, 0, &[0]),
            step(34, 9, 0, &[]),
        ]
        .concat()
    };
    [0, driver::EVENT_IDX, driver::PACKED].map(session).into()
}
