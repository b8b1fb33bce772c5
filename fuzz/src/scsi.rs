//! SCSI commands and task management, through a controller's real queues.
//!
//! Each completes once, writes only within its buffer, and leaves a read-only LUN as it was.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bdev::{BlockSize, Ram};
use conformance::User;
use driver::{Buffer, Driver};
use guest_mem::GuestAddr;
use rustix::event::{PollFd, PollFlags};
use vhost_target::{Endpoint, Lun, LunAddress, Scsi};

use crate::front_end::{self, CORES, MEMORY, VERSION_1, eventfd, message, send, words};
use crate::input::{Input, piece};

const DISK: usize = 64 << 10;
const SENT: u64 = 0x2_0000;
const ANSWER: u64 = 0x4_0000;
const RESPONSE: u32 = 108;
/// In a step's first byte, whose lowest two bits are the LUN.
const CONTROL: u8 = 4;
const DATA_OUT: u8 = 8;

pub(crate) fn run(mut input: Input<'_>) {
    let (_folder, path, listener) = front_end::listen();
    let disk = |block| Arc::new(Ram::new(DISK as u64, block).unwrap());
    let (at, sealed) = (|lun| LunAddress::new(0, lun).unwrap(), disk(BlockSize::B512));
    User::new(&*sealed, false).write(0, &[7; DISK]).unwrap();
    let scsi = Scsi::new()
        .lun(at(0), Lun::new(disk(BlockSize::B512), "small"))
        .lun(at(1), Lun::new(disk(BlockSize::B4096), "large"))
        .lun(at(2), Lun::new(sealed.clone(), "sealed").read_only(true));
    let server = scsi.serve("fuzz", &CORES, Endpoint::Listen(listener)).unwrap();

    let (socket, file) = (UnixStream::connect(&path).unwrap(), front_end::memfd(MEMORY));
    let memory = front_end::map(&file, MEMORY).lease();
    let tell = |request, payload: &[u64], fds: &[_]| {
        assert!(send(&socket, &message(request, 1, &words(payload)), fds));
    };
    let fds = [(); 4].map(|()| eventfd());
    tell(2, &[VERSION_1], &[]);
    tell(5, &[1, 0, MEMORY as u64, 0, 0], &[file.as_fd()]);
    let mut queues = [(2, &fds[0], &fds[1]), (0, &fds[2], &fds[3])].map(|(index, kick, call)| {
        let driver = Driver::new(&memory, 0x1000 + index * 0x8000, 8, 0);
        let [descriptors, available, used] = driver.areas().map(|area| area.0);
        tell(8, &[index | 8 << 32], &[]);
        tell(10, &[index], &[]);
        tell(9, &[index, descriptors, used, available, 0], &[]);
        tell(13, &[index], &[call.as_fd()]);
        tell(12, &[index], &[kick.as_fd()]);
        (driver, kick, call)
    });

    for _ in 0..32 {
        let Some(how) = input.step() else { break };
        let (len, cdb, data) = (u32::from(input.word()), input.array::<16>(), input.piece());
        let header = [&[1, 0, 0x40, how & 3][..], &[0; 15], &cdb, &[0; 16], data].concat();
        let (bytes, sent, room) = match (how & CONTROL, how & DATA_OUT) {
            (0, 0) => (&header[..], 51, RESPONSE + len),
            (0, _) => (&header[..], 51 + len, RESPONSE),
            _ => (data, 1 + len % 64, 1 + len / 64 % 16),
        };
        let (driver, kick, call) = &mut queues[usize::from(how & CONTROL != 0)];
        let guard = GuestAddr(ANSWER + u64::from(room));
        memory.write(GuestAddr(SENT), bytes).unwrap();
        memory.write(guard, &[0xa5_u8; 16]).unwrap();
        let id = driver.offer(&[Buffer::readable(SENT, sent), Buffer::writable(ANSWER, room)]);
        front_end::ring(kick);
        let used = loop {
            // Either may be interrupted. The fuzzer's own time limit finds a lost command.
            let _ = rustix::event::poll(&mut [PollFd::new(*call, PollFlags::IN)], None);
            let _ = rustix::io::read(*call, &mut [0; 8]);
            if let Some(used) = driver.take() {
                break used;
            }
        };
        assert!(Some(used.id) == id && used.len <= room, "{used:?} in {room} bytes");
        assert_eq!(memory.read::<[u8; 16]>(guard).unwrap(), [0xa5; 16]);
    }
    server.stop().unwrap();
    assert!(queues.iter_mut().all(|(driver, ..)| driver.take().is_none()));
    assert!(User::new(&*sealed, false).read(0, DISK).unwrap() == [7; DISK]);
}

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let step = |how, cdb: &[u8], data: &[u8]| {
        let mut step = [&[how, 0, 2], cdb].concat();
        step.resize(19, 0);
        [step, piece(data)].concat()
    };
    let unmap = [0x0016_0010, 0, 0, 8, 8, 0].map(u32::to_be_bytes).concat();
    let forms = |opcode| {
        let forms = [
            step(0, &[opcode, 0, 0, 0, 64], &[]),
            step(0, &[opcode, 0, 0, 0, 0, 0, 0, 0, 1], &[]),
            step(DATA_OUT, &[opcode, 0, 0, 0, 0, 0, 0, 0, 24], &unmap),
            step(DATA_OUT, &[opcode, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1], &[1]),
        ];
        forms.concat()
    };
    let opcodes =
        [0, 3, 0x12, 0x15, 0x1a, 0x25, 0x28, 0x2a, 0x2f, 0x41, 0x42, 0x5e, 0x89, 0x9e, 0xa0, 0xa3];
    let reset = [&[CONTROL, 23, 0][..], &[0; 16], &piece(&[0, 0, 0, 0, 5, 0, 0, 0, 1, 0, 0x40])];
    opcodes.map(forms).into_iter().chain([reset.concat()]).collect()
}
