//! Bytes on the socket that no library would send.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use vmm_sys_util::eventfd::EventFd;
use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use zerocopy::IntoBytes;

use crate::target::{Target, ram};
use crate::vmm::Vmm;

const GET_FEATURES: u32 = 1;
const SET_FEATURES: u32 = 2;
const SET_MEM_TABLE: u32 = 5;
const SET_VRING_NUM: u32 = 8;
const SET_VRING_CALL: u32 = 13;
const SET_PROTOCOL_FEATURES: u32 = 16;
const SET_VRING_ENABLE: u32 = 18;
const GET_CONFIG: u32 = 24;

const VERSION: u32 = 1;
const REPLY: u32 = 4;
const NEED_REPLY: u32 = 8;
const REPLY_ACK: u64 = 8;

fn message(request: u32, flags: u32, payload: &[u8]) -> Vec<u8> {
    [[request, flags, payload.len().try_into().unwrap()].as_bytes(), payload].concat()
}

fn dial(target: &Target) -> UnixStream {
    let socket = UnixStream::connect(target.socket()).unwrap();
    socket.set_read_timeout(Some(rig::WAIT_TIMEOUT)).unwrap();
    socket
}

fn reply(mut socket: &UnixStream, request: u32) -> Vec<u8> {
    let mut header = [0_u32; 3];
    socket.read_exact(header.as_mut_bytes()).unwrap();
    assert_eq!(header[..2], [request, VERSION | REPLY]);
    let mut payload = vec![0; header[2] as usize];
    socket.read_exact(&mut payload).unwrap();
    payload
}

fn await_hang_up(mut socket: UnixStream) {
    let result = socket.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
    assert!(matches!(result, Ok(_) | Err(ErrorKind::ConnectionReset)), "{result:?}");
}

#[test]
fn a_bad_message_ends_the_connection_with_its_cause_and_the_disk_goes_on() {
    let target = Target::new();
    for (bytes, cause) in [
        (b"GET / HTTP/1.1\r\n".to_vec(), "does not speak vhost-user"),
        ([GET_FEATURES, VERSION, u32::MAX].as_bytes().to_vec(), "over the limit of 4096"),
        (message(SET_FEATURES, VERSION, &[0; 8])[..15].to_vec(), "only part of a message"),
        (
            message(SET_FEATURES, VERSION, &[0; 7]),
            "SET_FEATURES: its payload of 7 bytes is too short",
        ),
        (message(9999, VERSION, &[]), "request 9999: it is not supported"),
        (message(SET_VRING_NUM, VERSION, [64, 8].as_bytes()), "there is no queue 64"),
        (message(SET_VRING_NUM, VERSION, [0, 65536].as_bytes()), "a queue size of 65536"),
        (message(SET_MEM_TABLE, VERSION, [1_u64; 5].as_bytes()), "is guest memory shared"),
    ] {
        let mut socket = dial(&target);
        socket.write_all(&bytes).unwrap();
        socket.shutdown(Shutdown::Write).unwrap();
        await_hang_up(socket);
        target.expect_error(cause);
    }
    Vmm::boot(&target.socket(), 0).assert_works();
}

#[test]
fn with_acknowledgements_a_refusal_is_an_answer() {
    let target = Target::new();
    let mut socket = dial(&target);
    socket.write_all(&message(SET_PROTOCOL_FEATURES, VERSION, REPLY_ACK.as_bytes())).unwrap();
    let (event, (_reader, pipe)) = (EventFd::new(0).unwrap(), std::io::pipe().unwrap());
    let ask = |request, payload: &[u8], fds: &[i32]| {
        socket.send_with_fds(&[&message(request, VERSION | NEED_REPLY, payload)[..]], fds).unwrap();
        reply(&socket, request)
    };
    let (yes, no) = (0_u64.as_bytes(), 1_u64.as_bytes());
    // QEMU 7.2 enables a ring before it has set any feature.
    assert_eq!(ask(SET_VRING_ENABLE, [0, 1].as_bytes(), &[]), yes);
    assert_eq!(ask(SET_VRING_CALL, &[0; 8], &[event.as_raw_fd()]), yes);
    assert_eq!(ask(SET_VRING_CALL, 0x100_u64.as_bytes(), &[]), yes);
    assert_eq!(ask(SET_VRING_CALL, &[0; 8], &[]), no);
    assert_eq!(ask(SET_VRING_CALL, &[0; 8], &[pipe.as_raw_fd()]), no);
    target.expect_error("no eventfd");
    assert_eq!(ask(SET_PROTOCOL_FEATURES, u64::MAX.as_bytes(), &[]), no);
    assert_eq!(ask(9999, &[], &[]), no);
    assert_eq!(ask(GET_CONFIG, [u32::MAX, 8, 0].as_bytes(), &[]), [u32::MAX, 0, 0].as_bytes());
}

#[test]
fn a_message_may_come_a_byte_at_a_time_and_a_stalled_one_holds_up_nothing() {
    let target = Target::new();
    let neighbour = Target::with(ram(), &target.cores, |blk| blk);
    let mut socket = dial(&target);
    for byte in message(GET_FEATURES, VERSION, &[]) {
        socket.write_all(&[byte]).unwrap();
        Vmm::boot(&neighbour.socket(), 0).assert_works();
    }
    assert_eq!(reply(&socket, GET_FEATURES).len(), 8);

    // Replies that are never read fill the socket, and then its requests are left unread too.
    socket.set_nonblocking(true).unwrap();
    let requests = message(GET_FEATURES, VERSION, &[]).repeat(1000);
    while socket.write(&requests).is_ok() {}
    Vmm::boot(&neighbour.socket(), 0).assert_works();
    target.server.stop().unwrap();
}

#[test]
fn random_messages_never_bring_the_server_down() {
    let mut rng = fastrand::Rng::with_seed(1);
    let target = Target::new();
    let memory = crate::vmm::memfd(1 << 16, rustix::fs::MemfdFlags::empty());
    let event = EventFd::new(0).unwrap();
    for _ in 0..100 {
        let mut socket = dial(&target);
        socket.write_all(&message(SET_PROTOCOL_FEATURES, VERSION, REPLY_ACK.as_bytes())).unwrap();
        for _ in 0..100 {
            let word = |_| [0, 0, 0, 1, 8, 4096, 1 << 16, u32::MAX, rng.u32(..)][rng.usize(..9)];
            let payload: Vec<u32> = (0..12).map(word).collect();
            let request = [rng.u32(..45), rng.u32(8..=12), 37][rng.usize(..3)];
            let bytes = message(
                request,
                VERSION | NEED_REPLY,
                &payload.as_bytes()[..48.min(rng.usize(..400))],
            );
            let fd =
                if (12..=14).contains(&request) { event.as_raw_fd() } else { memory.as_raw_fd() };
            if socket.send_with_fd(&bytes[..], fd).is_err() {
                break;
            }
        }
        socket.shutdown(Shutdown::Write).unwrap();
        await_hang_up(socket);
    }
    Vmm::boot(&target.socket(), 0).assert_works();
}
