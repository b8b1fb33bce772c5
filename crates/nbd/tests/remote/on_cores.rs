//! Our server among the other devices of its cores: moved, frozen, handed over and sharing a core.

use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::sync::mpsc;
use std::time::Duration;

use bdev::{Extent, Fault, Faulty, IoError};
use conformance::User;
use executor::PollMode;
use nbd::{Export, Server};
use queue_runtime::{Cores, Handover, Limit};
use rig::{WAIT_TIMEOUT, wait_until};

use crate::raw::{BLOCK_STATUS, READ, Raw, SIZE, WRITE};
use crate::server::ram;
use crate::{Site, patient};

fn one_core() -> Cores {
    Cores::start(&executor::allowed_cpus().unwrap()[..1], PollMode::Adaptive).unwrap()
}

fn await_that(what: &str, mut holds: impl FnMut() -> bool) {
    wait_until(what, WAIT_TIMEOUT, || Ok(holds().then_some(()))).unwrap();
}

/// A server with cores of its own, as another process would have.
struct Process {
    server: Server,
    cores: Cores,
    listener: UnixListener,
}

impl Process {
    fn start(site: &Site, export: Export) -> Self {
        Self::on(one_core(), UnixListener::bind(site.path("nbd.sock")).unwrap(), export)
    }

    fn on(cores: Cores, listener: UnixListener, export: Export) -> Self {
        let own = listener.try_clone().unwrap();
        let server = Server::options().cores(&cores).serve_unix(own, export).unwrap();
        Self { server, cores, listener }
    }

    fn successor(&self, export: Export, handover: Handover) -> Self {
        let cores = one_core();
        let _frozen = cores.freeze(WAIT_TIMEOUT).unwrap();
        let next = Self::on(cores, self.listener.try_clone().unwrap(), export);
        next.cores.import(handover).unwrap();
        next
    }

    fn upgrade(self, export: Export) -> Self {
        let frozen = self.cores.freeze(WAIT_TIMEOUT).unwrap();
        let next = self.successor(export, frozen.export().unwrap());
        drop(self);
        next
    }
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

/// A client with structured replies and `base:allocation`.
fn attach_for_status(site: &Site) -> Raw {
    let mut raw = Raw::greet(site);
    let query = [&[0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 15][..], b"base:allocation"].concat();
    for (option, data) in [(8, &[][..]), (10, &query), (7, &[0; 6])] {
        raw.option(option, data.len().try_into().unwrap(), data);
        assert_eq!(raw.verdict(), 1);
    }
    raw
}

#[test]
fn a_connection_is_handed_over_in_the_middle_of_an_option_a_write_and_a_reply() {
    let Some(site) = Site::new() else { return };
    let (export, data) = (Export::new(ram()), noise(16 << 20));
    let mut process = Process::start(&site, export.clone());
    let mut raw = Raw::greet(&site);
    raw.put(&[b"IHAVEOPT", &[0, 0]]);
    process = process.upgrade(export.clone());
    raw.put(&[&[0, 1, 0, 0, 0, 0]]);
    assert!(raw.take(10).starts_with(&SIZE.to_be_bytes()));

    raw.request(WRITE, 0, 512, 16 << 20);
    raw.put(&[&data[..9_000_001]]);
    process = process.upgrade(export.clone());
    raw.put(&[&data[9_000_001..]]);
    assert_eq!(raw.error(), 0);

    // The third has no room, and stays in the input buffer.
    (0..3).for_each(|_| raw.request(READ, 0, 512, 16 << 20));
    for _ in 0..3 {
        assert_eq!(raw.error(), 0);
        let start = raw.take(1001);
        process = process.upgrade(export.clone());
        assert!([start, raw.take(data.len() - 1001)].concat() == data);
    }
    assert_eq!(
        (process.server.status().connections, process.server.status().last_error),
        (1, None)
    );
}

#[test]
fn held_and_throttled_requests_wait_through_a_handover_and_fail_in_none() {
    let Some(site) = Site::new() else { return };
    let base = Arc::new(Faulty::new(ram()));
    base.set_rule(|_| Some(Fault::Fail(IoError::NoSpace)));
    let process = Process::start(&site, Export::new(base.clone()));
    let mut raw = Raw::attach(&site);
    let mut write = |n: u8| {
        raw.request(WRITE, 0, u64::from(n) << 20, 1 << 20);
        raw.put(&[&vec![n + 1; 1 << 20]]);
    };
    process.server.set_limits(&[Limit::bandwidth(4096.try_into().unwrap(), Duration::ZERO)]);
    (0..3).for_each(&mut write);
    await_that("a hold and two waits", || {
        let stats = process.server.stats();
        stats.held.is_some() && stats.throttled == 2
    });
    let frozen = process.cores.freeze(WAIT_TIMEOUT).unwrap();
    base.set_rule(|_| None);
    drop(frozen);
    assert_eq!(process.server.stats().writes.count, 0, "a drain lets nothing past a limit");

    let process = process.upgrade(Export::new(base.clone()));
    assert_eq!([(); 3].map(|()| raw.error()), [0; 3]);
    for n in 0..3 {
        assert!(
            User::new(&*base, true).read(n << 20, 1 << 20)
                == Ok(vec![n.to_le_bytes()[0] + 1; 1 << 20])
        );
    }
    assert_eq!(process.server.stats().writes.count, 3);
}

#[test]
fn a_description_is_refused_if_it_is_stale_cut_short_or_of_another_disk() {
    let Some(site) = Site::new() else { return };
    let export = Export::new(ram());
    let process = Process::start(&site, export.clone());
    let mut raw = Raw::attach(&site);
    let frozen = process.cores.freeze(WAIT_TIMEOUT).unwrap();
    let refusal = |export, handover| {
        let status = process.successor(export, handover).server.status();
        assert_eq!(status.connections, 0);
        status.last_error.unwrap()
    };
    let other = refusal(Export::new(ram()), frozen.export().unwrap());
    assert!(other.contains("no longer offered"), "{other}");

    let record = frozen.export().unwrap().into_records().unwrap().pop().unwrap();
    for len in (0..record.payload.len()).step_by(29) {
        let mut cut = Handover::default();
        cut.add(0x8000_0000_u32, b"export.nbd");
        cut.add_with(record.kind, &record.payload[..len], &record.fds).unwrap();
        assert!(refusal(export.clone(), cut).contains("malformed"));
    }

    let stale = frozen.export().unwrap();
    drop(frozen);
    raw.request(READ, 0, 0, 512);
    assert_eq!((raw.error(), raw.take(512)), (0, vec![0; 512]));
    assert!(refusal(export, stale).contains("served since"));
}

#[test]
fn the_layout_of_a_handover_is_stable() {
    let Some(site) = Site::new() else { return };
    let disk = ram();
    let process = Process::start(&site, Export::new(disk.clone()));
    let mut writer = Raw::attach(&site);
    // One message, so that the write has been seen once the read is answered.
    let header = |command: u8| {
        [
            &[0x25, 0x60, 0x95, 0x13, 0, 0, 0, command][..],
            b"a cookie",
            &512_u64.to_be_bytes(),
            &512_u32.to_be_bytes(),
        ]
        .concat()
    };
    writer.put(&[&header(0), &header(1), &[7; 100]]);
    assert_eq!((writer.error(), writer.take(512)), (0, vec![0; 512]));
    let mut newcomer = Raw::greet(&site);
    newcomer.option(8, 0, &[]);
    assert_eq!(newcomer.verdict(), 1);

    let records =
        process.cores.freeze(WAIT_TIMEOUT).unwrap().export().unwrap().into_records().unwrap();
    let (name, cookie) = (u64::from_le_bytes(*b"a client"), u64::from_be_bytes(*b"a cookie"));
    let terms = [8, name, 1, 0, 1, disk.disk_id().unwrap(), 0, 0, 0];
    let requests = [0, 0, 0, 1, cookie, 1, 0, 512, 512, 0, 0, 0, 100, 512, 1];
    let expected =
        [(2, 2, [&terms[..], &requests].concat()), (1, 1, vec![8, name, 1, 0, 0, 0, 1, 0, 0])];
    assert_eq!(records.len(), 3);
    for (record, (kind, fds, words)) in records[1..].iter().zip(expected) {
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        assert_eq!((record.kind, record.fds.len(), &record.payload), (kind, fds, &bytes));
    }
}

#[test]
fn a_client_keeps_its_data_while_its_connection_moves_between_cores() {
    let Some(site) = Site::new() else { return };
    let (cpus, base) = (executor::allowed_cpus().unwrap(), Arc::new(Faulty::new(ram())));
    base.set_rule(|_| Some(Fault::Delay(3)));
    let process = Process::start(&site, Export::new(base));
    let (device, data) = (site.open(patient()), noise(1 << 20));
    std::thread::scope(|scope| {
        let client = scope.spawn(|| {
            let mut user = User::new(&device, true);
            for offset in (0..16).map(|n| n << 19) {
                user.write(offset, &data).unwrap();
                assert!(user.read(offset, data.len()).unwrap() == data);
            }
        });
        for (_, &cpu) in
            (0..).zip(cpus.iter().cycle()).take_while(|(n, _)| *n < 4 || !client.is_finished())
        {
            process.cores.set_cpus(&[cpu]).unwrap();
            await_that("the move", || process.server.status().queues == [(0, cpu)]);
        }
    });
    assert_eq!((process.cores.status()[0].queues, device.status().connections), (1, 1));
}

#[test]
fn a_block_status_that_hangs_holds_up_no_request_no_client_and_no_handover() {
    let Some(site) = Site::new() else { return };
    let ((entered, has_entered), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let (disk, released) = (ram(), std::sync::Mutex::new(released));
    let hanging = Export::new(disk.clone()).extents(move |_| {
        let _ = entered.send(()).map(|()| released.lock().unwrap().recv());
        Extent::hole(512)
    });
    let old = Process::start(&site, hanging);
    // Declared after the server, so that a failure releases the look-up first.
    let release = release;
    let mut asker = attach_for_status(&site);
    asker.request(BLOCK_STATUS, 0, 0, 4096);
    has_entered.recv_timeout(WAIT_TIMEOUT).unwrap();
    let mut reader = Raw::attach(&site);
    reader.request(READ, 0, 0, 512);
    assert_eq!((reader.error(), reader.take(512)), (0, vec![0; 512]));

    let frozen = old.cores.freeze(WAIT_TIMEOUT).unwrap();
    let _new = old.successor(Export::new(disk), frozen.export().unwrap());
    let reply = asker.take(32);
    assert_eq!(
        (&reply[8..16], &reply[20..]),
        (&b"a cookie"[..], &[0, 0, 0, 0, 0, 0, 16, 0, 0, 0, 0, 0][..])
    );
    drop((release, old));
}
