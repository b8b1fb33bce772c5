//! Servers that crash, hang and come back.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use bdev::{Bdev, Channel, Cipher, Crypt, ErrorPolicy, Info, IoError, OnError, Op, Opening, Retry};
use conformance::{Keeps, User};
use nbd::Nbd;
use rig::WAIT_TIMEOUT;
use rig::remote::NbdServer;

use crate::{Site, await_reachable, flush, hasty, patient};

/// Killing it loses all that was not flushed.
pub(crate) const FORGETFUL: &str = "--filter=cache file disk.raw cache=writeback";
const TIMED_OUT: IoError = IoError::TimedOut;

pub(crate) fn stored(site: &Site, len: usize) -> Vec<u8> {
    fs::read(site.path("disk.raw")).unwrap()[..len].to_vec()
}

#[test]
fn writes_that_a_crash_lost_are_made_again_before_a_flush_succeeds() {
    let Some(site) = Site::new() else { return };
    let server = site.nbdkit(FORGETFUL);
    let device = site.open(patient());
    let mut user = User::new(&device, true);
    user.write(0, &[1; 2048]).unwrap();
    user.write(512, &[2; 512]).unwrap();
    user.run(Op::WriteZeroes { len: 512, unmap: true }, 1024, &[]).unwrap();
    drop(server);
    assert_eq!(stored(&site, 2048), [0; 2048], "the server must have lost them");

    device.set_timeout(Duration::from_millis(100));
    assert_eq!(User::new(&device, true).run(Op::Flush, 0, &[]), Err(TIMED_OUT));
    device.set_timeout(WAIT_TIMEOUT);
    let _server = site.nbdkit(FORGETFUL);
    flush(&mut user).unwrap();
    assert_eq!(stored(&site, 2048), [[1; 512], [2; 512], [0; 512], [1; 512]].concat());
}

#[test]
fn writes_that_were_given_up_are_not_made_again() {
    let Some(site) = Site::new() else { return };
    let server = site.nbdkit(FORGETFUL);
    let device = site.open(patient());
    let mut user = User::new(&device, true);
    [0, 512].into_iter().for_each(|offset| user.write(offset, &[1; 512]).unwrap());
    drop(server);
    await_reachable(&device, false);
    device.forget_unflushed(512..1024);
    let _server = site.nbdkit(FORGETFUL);
    flush(&mut user).unwrap();
    assert_eq!(stored(&site, 1024), [[1; 512], [0; 512]].concat());
}

/// Holds requests while the server is away, as a disk does.
#[derive(Debug)]
struct Holding(Arc<dyn Bdev>);

impl Bdev for Holding {
    fn info(&self) -> Info {
        self.0.info()
    }

    fn open(&self, opening: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        let policy = ErrorPolicy::new(OnError::Wait, |_| ());
        Ok(Box::new(Retry::new(self.0.open(opening)?, policy, opening)))
    }
}

fn conforms_through_crashes(line: &str, stack: fn(Arc<Nbd>) -> Arc<dyn Bdev>) {
    let Some(site) = Site::new() else { return };
    let mut server = site.nbdkit(line);
    let device = Arc::new(site.open(patient().replay_size(4 << 20)));
    let (top, is_over) = (Holding(stack(device.clone())), AtomicBool::new(false));
    thread::scope(|scope| {
        let check = scope.spawn(|| {
            while !is_over.load(SeqCst) {
                conformance::check(&top, Keeps::Data);
            }
        });
        for round in 0..6 {
            thread::sleep(Duration::from_millis(20 + 30 * round));
            drop(server);
            await_reachable(&device, false);
            server = site.nbdkit(line);
            await_reachable(&device, true);
        }
        is_over.store(true, SeqCst);
        check.join().unwrap();
    });
    assert_eq!(device.status().connections, 7);
}

#[test]
fn it_conforms_while_its_server_is_killed_again_and_again() {
    conforms_through_crashes("file disk.raw", |device| device);
}

/// The cipher keeps discards from nbdkit's cache, which passes them on and keeps the old data.
#[test]
fn it_conforms_while_a_server_that_loses_unflushed_writes_is_killed_again_and_again() {
    conforms_through_crashes(FORGETFUL, |device| {
        let key: Vec<_> = (0..32).collect();
        Arc::new(Crypt::options().open(device, Cipher::AesXtsPlain64, &key).unwrap())
    });
}

#[test]
fn a_server_that_hangs_fails_requests_after_the_timeout_and_is_used_again_when_it_goes_on() {
    let Some(site) = Site::new() else { return };
    let mut server = site.nbdkit("--threads=1 memory 16M");
    let device = site.open(hasty());
    let mut user = User::new(&device, true);
    server.set_frozen(true).unwrap();
    let start = Instant::now();
    assert_eq!(user.write(0, &[1; 512]), Err(TIMED_OUT));
    assert!(start.elapsed() >= Duration::from_millis(200) && !device.is_reachable());

    user.submit(User::request(Op::Flush, 0, &[]));
    assert_eq!(user.poll()[0].result(), Err(TIMED_OUT), "later requests fail at once");
    device.set_timeout(WAIT_TIMEOUT);
    server.set_frozen(false).unwrap();
    user.write(0, &[2; 512]).unwrap();
    assert_eq!(user.read(0, 512), Ok(vec![2; 512]));
}

#[test]
fn after_a_failed_flush_the_writes_are_sent_again() {
    let Some(site) = Site::new() else { return };
    // The first flush fails, and drops what was written.
    let script = [
        "eval",
        "get_size=echo 1M",
        "pread=head -c $3 /dev/zero",
        &format!("pwrite=cat > {}", site.path("cache").display()),
        &format!("flush=cd {}; mkdir once && rm cache; mv cache stored", site.0.path().display()),
    ];
    let _server = NbdServer::nbdkit(&site.path("nbd.sock"), script).unwrap();
    let device = site.open(patient());
    let mut user = User::new(&device, true);
    user.write(0, &[7; 512]).unwrap();
    assert!(user.run(Op::Flush, 0, &[]).is_err());
    user.read(0, 512).unwrap();
    assert_eq!(fs::read(site.path("stored")).unwrap(), [7; 512]);
}

#[test]
fn after_a_failed_durable_write_the_earlier_writes_are_sent_again() {
    let Some(site) = Site::new() else { return };
    // nbdkit does FUA by a flush. The first fails, and drops what was written.
    let folder = site.0.path().display();
    let script = [
        "eval",
        "get_size=echo 1M",
        "can_fua=echo emulate",
        "pread=head -c $3 /dev/zero",
        &format!("pwrite=cat > {folder}/cache$4"),
        &format!(
            "flush=cd {folder}; if mkdir once; then rm cache*; exit 1; fi; cp cache0 stored; :"
        ),
    ];
    let _server = NbdServer::nbdkit(&site.path("nbd.sock"), script).unwrap();
    let device = site.open(patient());
    let mut user = User::new(&device, true);
    user.write(0, &[7; 512]).unwrap();
    let mut durable = User::request(Op::Write, 512, &[8; 512]);
    durable.set_fua(true);
    user.submit(durable);
    let ended = rig::wait_until("the write to end", WAIT_TIMEOUT, || Ok(user.poll().pop()));
    assert!(ended.unwrap().result().is_err());
    flush(&mut user).unwrap();
    assert_eq!(fs::read(site.path("stored")).unwrap(), [7; 512]);
}

#[test]
fn flushes_go_one_at_a_time_and_those_that_wait_share_the_next() {
    let Some(site) = Site::new() else { return };
    let log = site.path("log");
    let script = [
        "--threads=16",
        "eval",
        "get_size=echo 1M",
        "thread_model=echo parallel",
        "pread=head -c $3 /dev/zero",
        "pwrite=cat > /dev/null",
        &format!("flush=printf '(' >> {0}; sleep 0.05; printf ')' >> {0}", log.display()),
    ];
    let _server = NbdServer::nbdkit(&site.path("nbd.sock"), script).unwrap();
    let device = site.open(patient());
    let (mut user, mut ended) = (User::new(&device, true), Vec::new());
    (0..4).for_each(|_| user.submit(User::request(Op::Flush, 0, &[])));
    let have_ended = || {
        ended.extend(user.poll().iter().map(bdev::Request::result));
        Ok((ended.len() == 4).then_some(()))
    };
    rig::wait_until("the flushes to end", WAIT_TIMEOUT, have_ended).unwrap();
    assert_eq!(ended, [Ok(()); 4]);
    assert_eq!(fs::read_to_string(log).unwrap(), "()()");
}

#[test]
fn a_flush_that_waited_behind_a_failed_one_still_reaches_the_server() {
    let Some(site) = Site::new() else { return };
    let flush = format!("flush=cd {}; printf f >> log; ! mkdir once", site.0.path().display());
    let script = ["eval", "get_size=echo 1M", "pread=:", "pwrite=:", &flush];
    let _server = NbdServer::nbdkit(&site.path("nbd.sock"), script).unwrap();
    let device = site.open(patient());
    let mut user = User::new(&device, true);
    (0..2).for_each(|_| user.submit(User::request(Op::Flush, 0, &[])));
    let mut ended = user.reap();
    if ended.len() < 2 {
        ended.extend(user.reap());
    }
    assert_eq!(ended.iter().map(|it| it.result().is_ok()).collect::<Vec<_>>(), [false, true]);
    assert_eq!(fs::read_to_string(site.path("log")).unwrap(), "ff");
}

#[test]
fn after_a_failed_durable_write_the_earlier_zeroing_is_sent_again() {
    let Some(site) = Site::new() else { return };
    let zero = format!("zero=printf z >> {}", site.path("log").display());
    let script = ["eval", "get_size=echo 1M", "pread=:", "pwrite=exit 1", "flush=:", &zero];
    let script = script.into_iter().chain(["can_fua=echo emulate"]);
    let _server = NbdServer::nbdkit(&site.path("nbd.sock"), script).unwrap();
    let device = site.open(patient());
    let mut user = User::new(&device, true);
    user.run(Op::WriteZeroes { len: 512, unmap: true }, 0, &[]).unwrap();
    let mut durable = User::request(Op::Write, 512, &[8; 512]);
    durable.set_fua(true);
    user.submit(durable);
    assert!(user.reap()[0].result().is_err());
    flush(&mut user).unwrap();
    assert_eq!(fs::read_to_string(site.path("log")).unwrap(), "zz");
}

#[test]
fn an_optional_device_opens_without_its_server_and_learns_its_size_later() {
    let Some(site) = Site::new() else { return };
    let device = site.open(patient().optional(true));
    assert_eq!((device.is_reachable(), device.info().size()), (false, 512));
    let server = site.nbdkit("memory 16M");
    await_reachable(&device, true);
    assert_eq!(device.info().size(), 16 << 20);

    drop(server);
    let _smaller = site.nbdkit("memory 1M");
    let is_refused = |why: nbd::Error| why.to_string().contains("has 1048576 bytes");
    let refusal = || Ok(device.status().trouble.is_some_and(is_refused).then_some(()));
    rig::wait_until("the smaller disk to be refused", WAIT_TIMEOUT, refusal).unwrap();
}

#[test]
fn while_the_server_is_away_flushes_and_urgent_requests_fail_and_others_wait() {
    let Some(site) = Site::new() else { return };
    let server = site.nbdkit(FORGETFUL);
    let device = site.open(Nbd::options());
    let [mut waiting, mut failfast, mut hurried] = [(); 3].map(|()| User::new(&device, true));
    waiting.write(0, &[1; 512]).unwrap();
    drop(server);
    await_reachable(&device, false);

    waiting.submit(User::request(Op::Write, 512, &[2; 512]));
    assert_eq!(waiting.run(Op::Flush, 0, &[]), Err(IoError::Unavailable));
    let mut request = User::request(Op::Write, 1024, &[3; 512]);
    request.set_failfast(true);
    failfast.submit(request);
    assert_eq!(failfast.reap()[0].result(), Err(IoError::Unavailable));
    hurried.hurry();
    assert_eq!(hurried.write(1024, &[4; 512]), Err(IoError::Unavailable));

    let _server = site.nbdkit(FORGETFUL);
    waiting.reap()[0].result().unwrap();
    flush(&mut waiting).unwrap();
    assert_eq!(stored(&site, 1536), [[1; 512], [2; 512], [0; 512]].concat());
}

/// A server of `disk.raw`, with these scripts for writes and flushes.
fn scripted(site: &Site, before_write: &str, flush: &str) -> NbdServer {
    let cd = format!("cd {}", site.0.path().display());
    let dd = "dd status=none bs=512 iflag=fullblock";
    let script = [
        "--threads=4",
        "eval",
        "get_size=echo 16M",
        "thread_model=echo parallel",
        &format!("pread={cd}; {dd} if=disk.raw skip=$(($4 / 512)) count=$(($3 / 512))"),
        &format!("pwrite={cd}; {before_write}; {dd} of=disk.raw conv=notrunc seek=$(($4 / 512))"),
        &format!("flush={cd}; {flush}"),
    ];
    NbdServer::nbdkit(&site.path("nbd.sock"), script).unwrap()
}

#[test]
fn a_write_that_timed_out_does_not_land_after_a_later_one() {
    let Some(site) = Site::new() else { return };
    let _server = scripted(&site, "if mkdir once; then sleep 3; touch late; fi", ":");
    let device = site.open(hasty());
    let mut user = User::new(&device, true);
    assert_eq!(user.write(0, &[1; 512]), Err(TIMED_OUT));
    device.set_timeout(WAIT_TIMEOUT);
    user.write(0, &[2; 512]).unwrap();
    assert!(site.path("late").exists());
    assert_eq!(stored(&site, 512), [2; 512]);
}

#[test]
fn a_full_server_that_drops_its_cache_is_read_meanwhile_and_gets_the_writes_again() {
    let Some(site) = Site::new() else { return };
    let refuse = "echo ENOSPC >&2; exit 1";
    let _server = scripted(
        &site,
        &format!("if [ -e full ]; then cat > /dev/null; {refuse}; fi"),
        &format!(
            "if [ -e full ]; then truncate -s 0 disk.raw; truncate -s 16M disk.raw; {refuse}; fi"
        ),
    );
    let device = site.open(patient());
    let mut user = User::new(&device, true);
    user.write(512, &[1; 512]).unwrap();
    fs::write(site.path("full"), "").unwrap();
    for _ in 0..3 {
        assert_eq!(user.run(Op::Flush, 0, &[]), Err(IoError::NoSpace));
        assert_eq!(user.write(0, &[2; 512]), Err(IoError::NoSpace));
        assert_eq!(user.read(0, 1024), Ok([[0; 512], [1; 512]].concat()));
        thread::sleep(Duration::from_millis(150));
    }
    assert_eq!(stored(&site, 1024), [0; 1024], "the server must have lost it");

    fs::remove_file(site.path("full")).unwrap();
    flush(&mut user).unwrap();
    assert_eq!(stored(&site, 1024), [[0; 512], [1; 512]].concat());
    assert_eq!(device.status().connections, 1);
}

#[test]
fn a_server_that_cannot_flush_is_not_written_unless_it_needs_no_flush() {
    let Some(site) = Site::new() else { return };
    let server = site.nbdkit("memory 16M");
    let device = site.open(patient());
    drop(server);
    let script = ["eval", "get_size=echo 16M", "pread=:", "pwrite=cat > /dev/null"];
    let _server = NbdServer::nbdkit(&site.path("nbd.sock"), script).unwrap();
    let is_refused = |why: nbd::Error| why.to_string().starts_with("the server cannot flush");
    assert!(is_refused(patient().open(&site.uri()).unwrap_err()));
    site.open(patient().read_only(true));

    let refusal = || Ok(device.status().trouble.is_some_and(is_refused).then_some(()));
    rig::wait_until("the server to be refused", WAIT_TIMEOUT, refusal).unwrap();
    device.set_needs_flush(false);
    User::new(&device, true).write(0, &[1; 512]).unwrap();
}
