//! Hosts that share a disk, crash, stall and restore copies.

use std::io;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use bdev::{
    Bdev, BlockSize, Blocking, Channel, Fault, Faulty, Info, IoError, Op, Opening, Ram, Split,
};
use conformance::{Keeps, User};
use lease::{Error, Leased, Options};
use tempfile::TempDir;

const SIZE: usize = 64 << 10;
const DATA: u64 = 8192;

/// A disk as a host sees it over a network.
#[derive(Debug)]
struct Remote(Arc<Faulty>);

impl Bdev for Remote {
    fn info(&self) -> Info {
        self.0.info()
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        self.0.open(opening)
    }

    fn is_remote(&self) -> bool {
        true
    }
}

struct Host {
    state: TempDir,
    link: Arc<Faulty>,
}

impl Host {
    fn new(disk: &Arc<dyn Bdev>) -> Self {
        Self { state: tempfile::tempdir().unwrap(), link: Arc::new(Faulty::new(disk.clone())) }
    }

    fn options(&self) -> Options {
        let options = Options::new(0, [1; 16]).interval(Duration::from_millis(200));
        options.record(self.state.path().join("lease"))
    }

    fn open_local(&self) -> Result<Arc<Leased>, Error> {
        self.options().acquire(self.link.clone())
    }

    fn open_remote(&self) -> Result<Arc<Leased>, Error> {
        self.options().acquire(Arc::new(Remote(self.link.clone())))
    }

    fn cut_off(&self) {
        self.link.set_rule(|_| Some(Fault::Fail(IoError::Unavailable)));
    }

    fn crash(&self, leased: Arc<Leased>) {
        self.cut_off();
        drop(leased);
        self.link.heal();
    }
}

fn disk(size: usize) -> Arc<dyn Bdev> {
    Arc::new(Ram::new(size as u64, BlockSize::B512).unwrap())
}

fn io(device: Arc<dyn Bdev>) -> Blocking {
    Blocking::new(device).unwrap()
}

/// Writes, and waits out a link that is down.
fn write(leased: &Arc<Leased>, byte: u8) -> Result<(), IoError> {
    loop {
        match io(leased.clone()).write(DATA, &[byte; 512]) {
            Err(IoError::Unavailable) => thread::sleep(Duration::from_millis(10)),
            result => return result,
        }
    }
}

#[test]
fn it_conforms_with_and_without_a_heartbeat() {
    for open in [Host::open_local, Host::open_remote] {
        let host = Host::new(&disk(9 << 20));
        let leased = open(&host).unwrap();
        conformance::check(&Split::new(leased.clone(), 4096, None).unwrap(), Keeps::Data);
        assert_eq!(User::new(&*leased, true).write(3584, &[1; 1024]), Err(IoError::OutOfRange));
    }
}

#[test]
fn a_second_host_is_refused_until_the_first_has_let_go() {
    let disk = disk(SIZE);
    let (first, second) = (Host::new(&disk), Host::new(&disk));
    let leased = first.open_remote().unwrap();
    assert!(matches!(second.open_remote(), Err(Error::InUse { .. })));
    assert!(matches!(second.open_local(), Err(Error::InUse { .. })));
    assert!(matches!(second.options().check_unused(&disk), Err(Error::InUse { .. })));
    assert_eq!(write(&leased, 1), Ok(()));
    drop(leased);
    assert_eq!(write(&second.open_remote().unwrap(), 2), Ok(()));
}

#[test]
fn of_hosts_that_start_together_at_most_one_gets_it() {
    let disk = disk(SIZE);
    let hosts = [(); 4].map(|()| Host::new(&disk));
    let leases = thread::scope(|scope| {
        hosts.each_ref().map(|host| scope.spawn(|| host.open_remote())).map(|it| it.join().unwrap())
    });
    assert!(leases.iter().flatten().filter(|leased| write(leased, 1).is_ok()).count() <= 1);
}

#[test]
fn a_host_that_was_cut_off_goes_on_unless_another_has_taken_over() {
    let disk = disk(SIZE);
    let (first, second) = (Host::new(&disk), Host::new(&disk));
    let leased = first.open_remote().unwrap();
    first.cut_off();
    thread::sleep(Duration::from_secs(2));
    assert_eq!(leased.failure(), Some(IoError::Unavailable));
    first.link.heal();
    assert_eq!(write(&leased, 1), Ok(()));

    first.cut_off();
    let successor = second.open_remote().unwrap();
    write(&successor, 2).unwrap();
    first.link.heal();
    assert_eq!(write(&leased, 3), Err(IoError::Fenced));
    assert_eq!(io(leased.clone()).read(DATA, 512), Err(IoError::Fenced));
    drop(leased);
    assert_eq!(io(disk).read(DATA, 512), Ok(vec![2; 512]));
    assert_eq!(write(&successor, 4), Ok(()));
}

#[test]
fn its_own_host_restarts_with_no_wait_for_the_lease() {
    let host = Host::new(&disk(SIZE));
    host.crash(host.open_remote().unwrap());
    let patient = host.options().interval(Duration::from_secs(3600));
    assert_eq!(write(&patient.acquire(Arc::new(Remote(host.link.clone()))).unwrap(), 1), Ok(()));
}

#[test]
fn a_file_that_its_host_has_open_is_not_taken_through_a_server() {
    let disk = disk(SIZE);
    let (first, second) = (Host::new(&disk), Host::new(&disk));
    let leased = first.open_local().unwrap();
    assert!(matches!(second.open_remote(), Err(Error::NotClosed { .. })));
    first.crash(leased);
    assert!(second.open_local().is_ok());
}

#[test]
fn a_copy_from_before_a_crash_is_refused_or_known_to_lack_writes() {
    for is_flushed in [true, false] {
        let disk = disk(SIZE);
        let host = Host::new(&disk);
        let leased = host.open_local().unwrap();
        write(&leased, 1).unwrap();
        io(leased.clone()).run(Op::Flush, 0).unwrap();
        let copy = io(disk.clone()).read(0, SIZE).unwrap();
        write(&leased, 2).unwrap();
        if is_flushed {
            io(leased.clone()).run(Op::Flush, 0).unwrap();
        }
        host.crash(leased);
        io(disk).write(0, &copy).unwrap();

        if is_flushed {
            assert!(matches!(host.open_local(), Err(Error::Older)));
            drop(host.options().adopt(true).acquire(host.link.clone()).unwrap());
        }
        assert!(host.open_local().unwrap().has_lost_writes());
        host.open_local().unwrap().clear_lost_writes();
        assert!(!host.open_local().unwrap().has_lost_writes());
    }
}

#[test]
fn a_copy_from_amid_a_stream_of_writes_is_older_once_those_are_flushed() {
    let disk = disk(SIZE);
    let host = Host::new(&disk);
    let leased = host.open_local().unwrap();
    let mut user = User::new(&*leased, true);
    (0..200).for_each(|_| user.write(DATA, &[1; 512]).unwrap());
    let copy = io(disk.clone()).read(0, SIZE).unwrap();
    user.write(DATA, &[2; 512]).unwrap();
    user.run(Op::Flush, 0, &[]).unwrap();
    drop(user);
    host.crash(leased);
    io(disk).write(0, &copy).unwrap();
    assert!(matches!(host.open_local(), Err(Error::Older)));
}

/// Whether `copy` is refused after a crash.
fn is_refused(host: &Host, disk: &Arc<dyn Bdev>, leased: Arc<Leased>, copy: &[u8]) -> bool {
    host.crash(leased);
    io(disk.clone()).write(0, copy).unwrap();
    matches!(host.open_local(), Err(Error::Older))
}

/// An array writes on some channels and flushes on another.
#[test]
fn a_flush_makes_a_copy_older_whichever_channel_has_written() {
    let disk = disk(SIZE);
    let host = Host::new(&disk);
    let leased = host.open_local().unwrap();
    let (mut writer, mut flusher) = (io(leased.clone()), io(leased.clone()));
    (0..200).for_each(|_| writer.write(DATA, &[1; 512]).unwrap());
    flusher.run(Op::Flush, 0).unwrap();
    let copy = io(disk.clone()).read(0, SIZE).unwrap();
    writer.write(DATA, &[2; 512]).unwrap();
    flusher.run(Op::Flush, 0).unwrap();
    drop((writer, flusher));
    assert!(is_refused(&host, &disk, leased, &copy));
}

#[test]
fn a_copy_that_has_the_stamp_beside_a_write_and_lacks_the_write_is_older_after_a_flush() {
    let disk = disk(SIZE);
    let host = Host::new(&disk);
    let leased = host.open_local().unwrap();
    let mut user = io(leased.clone());
    user.write(DATA, &[1; 512]).unwrap();
    let mut copy = io(disk.clone()).read(0, SIZE).unwrap();
    copy[4096..].fill(0);
    user.run(Op::Flush, 0).unwrap();
    drop(user);
    assert!(is_refused(&host, &disk, leased, &copy));
}

#[test]
fn a_flush_waits_for_the_stamp_of_another_channel_and_then_has_its_own() {
    let disk = disk(SIZE);
    let host = Host::new(&disk);
    let leased = host.open_local().unwrap();
    write(&leased, 1).unwrap();
    let copy = io(disk.clone()).read(0, SIZE).unwrap();
    let (began, has_begun) = std::sync::mpsc::channel();
    host.link.set_rule(move |request| {
        let is_stamp = request.op() == Op::Write && request.offset() == 0;
        (is_stamp && began.send(()).is_ok()).then_some(Fault::Delay(1000))
    });
    thread::scope(|scope| {
        scope.spawn(|| write(&leased, 2).unwrap());
        has_begun.recv().unwrap();
        drop(has_begun);
        io(leased.clone()).run(Op::Flush, 0).unwrap();
    });
    assert!(is_refused(&host, &disk, leased, &copy));
}

#[test]
fn a_damaged_record_refuses_a_start_and_not_an_upgrade() {
    let host = Host::new(&disk(SIZE));
    drop(host.open_local().unwrap());
    std::fs::write(host.state.path().join("lease"), [1; 64]).unwrap();
    assert!(matches!(host.open_local(), Err(Error::Record { .. })));
    assert_eq!(write(&host.options().resume(true).acquire(host.link.clone()).unwrap(), 1), Ok(()));
}

#[test]
fn a_stamp_that_a_failed_flush_has_lost_is_not_held_against_the_disk() {
    let disk = disk(SIZE);
    let host = Host::new(&disk);
    let leased = host.open_local().unwrap();
    let before = io(disk.clone()).read(0, SIZE).unwrap();
    write(&leased, 1).unwrap();
    host.link.set_rule(|_| Some(Fault::Fail(IoError::WritesLost)));
    assert!(io(leased.clone()).run(Op::Flush, 0).is_err());
    io(disk).write(0, &before).unwrap();
    host.link.heal();
    io(leased.clone()).run(Op::Flush, 0).unwrap();
    host.crash(leased);
    assert!(host.open_local().unwrap().has_lost_writes());
}
