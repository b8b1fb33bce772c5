//! Replicas that are slow, silent or away, and that come back as they were or otherwise.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use bdev::{Fault, IoError};
use conformance::Keeps;

use super::fixture::*;
use super::server::Behaviour::{Gone, Silent, Well};
use super::server::Server;
use crate::MemberState::{Active, Failed, Foreign, Lagging, Unreachable};
use crate::geometry::{Mask, bit};
use crate::{Array, ArrayOptions, Error, Health, Level, Member, MemberState, Quorum, Status};

/// So long that only a replica which a test has upset is ever set aside.
const NEVER: Duration = Duration::from_secs(3600);

/// Disks, of which the first `local` are used directly and the rest through their servers.
struct Site {
    disks: Disks,
    servers: Vec<Arc<Server>>,
    local: usize,
}

impl Site {
    fn new(count: usize, local: usize, size: usize) -> Self {
        let disks = Disks::block(count, size);
        Self {
            servers: disks.0.iter().map(|it| Server::new(it.bdev(), false)).collect(),
            disks,
            local,
        }
    }

    fn member(&self, n: usize) -> Member {
        if n < self.local { self.disks.member(n) } else { self.servers[n].member(n) }
    }

    fn open(&self, options: &ArrayOptions, which: Mask) -> Result<Array, Error> {
        options
            .open((0..self.servers.len()).filter(|&n| which & bit(n) != 0).map(|n| self.member(n)))
    }

    /// Written and flushed everywhere.
    fn filled(&self, options: &ArrayOptions) -> (Array, Vec<u8>) {
        let array = self.open(options, !0).unwrap();
        let data = noise(1, array.shared.info.size() as usize);
        let mut session = array.session().unwrap();
        session.write(0, &data).and_then(|()| session.persist()).unwrap();
        (array, data)
    }

    /// Waits until all are active, and has each hold `data`.
    fn assert_identical(&self, array: &Array, data: &[u8]) -> Status {
        let status = await_status(array, |status| status.health == Health::Healthy);
        let start = array.shared.geometry.data_start;
        assert!(self.disks.0.iter().all(|disk| disk.read(start, data.len()) == data));
        status
    }
}

fn long_timeouts(quorum: usize) -> Quorum {
    Quorum::new(quorum).max_lag(NEVER).timeout(NEVER)
}

fn hasty(quorum: usize) -> Quorum {
    long_timeouts(quorum).max_lag(Duration::from_millis(1))
}

fn replicas(quorum: Quorum) -> ArrayOptions {
    options(Level::Raid1).quorum(quorum)
}

fn await_state(array: &Array, n: usize, wanted: MemberState) {
    await_status(array, |_| state(array, n) == wanted);
}

#[test]
fn replicas_conform_while_they_are_set_aside_again_and_again() {
    let site = Site::new(3, 1, 9 * MIB);
    for (seed, disk) in site.disks.0.iter().enumerate() {
        let (Disk::Block(faulty), mut rng) = (disk, fastrand::Rng::with_seed(seed as u64)) else {
            panic!()
        };
        faulty.set_rule(move |_| (rng.u8(..4) == 0).then(|| Fault::Delay(rng.u32(..4))));
    }
    let array = site.open(&replicas(long_timeouts(2).max_lag(Duration::ZERO)), !0).unwrap();
    conformance::check(&array, Keeps::Data);
    array.set_quorum(long_timeouts(3)).unwrap();
    assert!(site.assert_identical(&array, &contents(&array).unwrap()).rebuilt > 0);
}

#[test]
fn a_silent_replica_holds_up_no_write_is_never_read_and_copies_only_what_it_missed() {
    for local in [0, 1] {
        let site = Site::new(3, local, 8 * MIB);
        let (array, mut data) = site.filled(&replicas(long_timeouts(2)));
        site.servers[1].set(Silent);
        array.set_quorum(hasty(2)).unwrap();
        let mut session = array.session().unwrap();
        for (round, at) in (0..200).map(|round| (round, round % 20 * 65536)) {
            data[at..][..4096].fill(round as u8);
            session.write(at as u64, &data[at..][..4096]).and_then(|()| session.persist()).unwrap();
        }
        assert!(contents(&array) == Ok(data.clone()));
        assert_eq!((state(&array, 1), array.status().members[1].backlog), (Lagging, 20 * 4096));
        assert!(site.servers[1].held.load(SeqCst) <= 8192, "it was sent more after the first");

        array.set_quorum(long_timeouts(2)).unwrap();
        site.servers[1].set(Well);
        session.persist().unwrap();
        drop(session);
        assert!(site.assert_identical(&array, &data).rebuilt <= 2 * MIB as u64);
    }
}

#[test]
fn one_disk_behind_two_servers_is_not_taken_for_two_replicas() {
    let site = Site::new(3, 0, 8 * MIB);
    let alias = Server::new(site.disks.0[1].bdev(), false).member(2);
    let refusal =
        replicas(long_timeouts(2)).open([site.member(0), site.member(1), alias]).unwrap_err();
    assert!(refusal.to_string().contains("it is the same disk as"), "{refusal}");
    let (array, data) = site.filled(&replicas(long_timeouts(2)));
    site.assert_identical(&array, &data);
}

#[test]
fn reads_are_local_and_otherwise_pass_over_a_replica_that_falls_silent() {
    let site = Site::new(3, 1, 8 * MIB);
    let (array, data) = site.filled(&replicas(Quorum::new(1).timeout(NEVER)));
    site.assert_identical(&array, &data);
    let reads = || site.servers.iter().map(|server| server.reads.load(SeqCst)).sum::<u64>();
    let before = reads();
    assert!(contents(&array) == Ok(data.clone()) && reads() == before);

    array.fail("0").unwrap();
    [1, 2].into_iter().for_each(|n| await_state(&array, n, Active));
    site.servers[2].set(Silent);
    assert!(contents(&array) == Ok(data) && reads() > before);
    assert_ne!(state(&array, 2), Active);
}

#[test]
fn a_replica_whose_server_restarts_gets_what_it_may_have_lost_whatever_its_disk_then_holds() {
    let site = Site::new(3, 1, 8 * MIB);
    let (array, mut data) = site.filled(&replicas(long_timeouts(2)));
    let (old, size) = (site.disks.0[2].image(), data.len() as u64);
    let start = array.shared.geometry.data_start;
    let mut restart = |(at, image): (u64, &[u8]), is_seen: bool| {
        let before = array.status().rebuilt;
        change(&array, &mut data, 0, 4096);
        site.servers[2].set(Gone);
        if is_seen {
            change(&array, &mut data, 3 * MIB, 4096);
            assert_eq!(state(&array, 2), Unreachable);
        }
        site.disks.0[2].write(at, image);
        site.servers[2].set(Well);
        change(&array, &mut data, 3 * MIB, 4096);
        site.assert_identical(&array, &data).rebuilt - before
    };
    // It has lost only its cache, then it is an old copy, and then blank.
    assert!(restart((start, &old[start as usize..][..4096]), true) <= 2 * MIB as u64);
    assert!(restart((0, &old), false) >= size);
    assert!(restart((0, &vec![0; 8 * MIB]), false) >= size);

    site.servers[2].set(Gone);
    site.disks.0[2].write(0, &noise(5, MIB));
    site.servers[2].set(Well);
    await_state(&array, 2, Foreign);
    assert!(site.disks.0[2].read(0, MIB) == noise(5, MIB));
}

#[test]
fn below_quorum_writes_wait_until_a_replica_is_back_or_else_fail() {
    let site = Site::new(3, 1, 2 * MIB);
    let (array, mut data) = site.filled(&replicas(long_timeouts(2)));
    for behaviour in [Gone, Silent] {
        let timeout = Duration::from_millis(200);
        [1, 2].into_iter().for_each(|n| site.servers[n].set(behaviour));
        array.set_quorum(hasty(2).timeout(timeout)).unwrap();
        let (mut session, start) = (array.session().unwrap(), Instant::now());
        assert_eq!(session.write(0, &data[..512]), Err(IoError::TimedOut));
        assert!(start.elapsed() >= timeout && session.persist().is_err());
        assert_eq!(array.status().health, Health::BelowQuorum);
        assert!(contents(&array) == Ok(data.clone()));
        drop(session);

        array.set_quorum(long_timeouts(2)).unwrap();
        thread::scope(|scope| {
            let writer = scope.spawn(|| change(&array, &mut data, 0, MIB));
            thread::sleep(Duration::from_millis(50));
            assert!(!writer.is_finished());
            site.servers[1].set(Well);
        });
        assert_refused(array.fail("1"), "would have no quorum");
        site.servers[2].set(Well);
        site.assert_identical(&array, &data);
    }
}

#[test]
fn without_a_timeout_a_write_below_quorum_is_handed_back_to_be_held() {
    let site = Site::new(3, 1, 2 * MIB);
    let (array, data) = site.filled(&replicas(Quorum::new(2)));
    [1, 2].into_iter().for_each(|n| site.servers[n].set(Gone));
    assert_eq!(array.session().unwrap().write(0, &data[..512]), Err(IoError::Unavailable));
    [1, 2].into_iter().for_each(|n| site.servers[n].set(Well));
    site.assert_identical(&array, &data);
}

#[test]
fn an_array_that_loses_all_its_replicas_goes_on_when_they_are_back_with_their_data() {
    let site = Site::new(3, 0, 2 * MIB);
    let (array, mut data) = site.filled(&replicas(long_timeouts(2)));
    site.servers.iter().for_each(|server| server.set(Gone));
    thread::scope(|scope| {
        scope.spawn(|| change(&array, &mut data, 0, MIB));
        await_status(&array, |_| array.shared.state().is_cut_off);
        assert_refused(array.scrub(false), "degraded");
        site.servers.iter().for_each(|server| server.set(Well));
    });
    site.assert_identical(&array, &data);

    site.servers.iter().for_each(|server| server.set(Gone));
    site.disks.0.iter().for_each(|disk| disk.write(0, &vec![0; 2 * MIB]));
    site.servers.iter().for_each(|server| server.set(Well));
    assert_eq!(contents(&array), Err(EIO));
    assert!(array.status().problem.unwrap().contains("is back without its data"));
}

#[test]
fn an_array_starts_without_a_replica_and_takes_it_when_it_answers_unless_it_was_failed() {
    for behaviour in [Gone, Silent] {
        let (site, options) = (Site::new(3, 1, 8 * MIB), replicas(long_timeouts(2)));
        let (_, mut data) = site.filled(&options);
        site.servers[2].set(behaviour);
        let array = site.open(&options, !0).unwrap();
        assert_eq!(state(&array, 2), Unreachable);
        change(&array, &mut data, MIB, 4096);
        site.servers[2].set(Well);
        assert!(site.assert_identical(&array, &data).rebuilt <= MIB as u64);

        array.fail("2").unwrap();
        change(&array, &mut data, 0, 4096);
        drop(array);
        let array = site.open(&options, !0).unwrap();
        await_state(&array, 2, Failed);
        array.add(site.member(2), false).unwrap();
        site.assert_identical(&array, &data);
    }
}

#[test]
fn another_host_starts_with_enough_survivors_and_the_first_then_gives_way() {
    let site = Site::new(3, 1, 2 * MIB);
    let (first, mut data) = site.filled(&replicas(long_timeouts(2)));
    site.servers[2].set(Gone);
    change(&first, &mut data, 0, MIB);
    site.servers[1].set(Gone);
    await_status(&first, |status| status.health == Health::BelowQuorum);

    let (elsewhere, plain) = (&site.disks, options(Level::Raid1));
    for alone in [bit(1), bit(2)] {
        assert_refused(elsewhere.open(&plain, alone), "may hold acknowledged writes");
    }
    assert_refused(elsewhere.open(&replicas(long_timeouts(1)), bit(2)), "bring back 1 more");
    let second = elsewhere.open(&plain, 0b110).unwrap();
    assert!(contents(&second) == Ok(data.clone()));
    change(&second, &mut data, 0, 4096);
    drop(second);

    site.servers[1].set(Well);
    let stopped = await_status(&first, |status| status.health == Health::Stopped);
    assert!(stopped.problem.unwrap().contains("started elsewhere"));
    drop(first);
    site.servers[2].set(Well);
    site.assert_identical(&site.open(&plain, !0).unwrap(), &data);
}

#[test]
fn one_survivor_starts_only_if_all_others_are_excluded_and_then_outranks_them() {
    let site = Site::new(3, 3, 2 * MIB);
    let (array, mut data) = site.filled(&replicas(long_timeouts(2)));
    array.fail("2").unwrap();
    change(&array, &mut data.clone(), 0, MIB);
    drop(array);
    let open =
        |other| replicas(long_timeouts(1)).open([Member::excluded("0"), other, site.member(2)]);
    assert_refused(open(Member::missing("1", "gone")), "exclude all that are absent or blank");
    change(&open(Member::excluded("1")).unwrap(), &mut data, MIB, 4096);

    let array = site.open(&replicas(long_timeouts(1)), !0).unwrap();
    assert_eq!([0, 1].map(|n| state(&array, n)), [Failed; 2]);
    [0, 1].into_iter().for_each(|n| array.add(site.member(n), false).unwrap());
    site.assert_identical(&array, &data);
}

#[test]
fn with_a_quorum_of_one_a_host_starts_alone_only_if_it_knows_its_replica_to_be_current() {
    let (site, folder) = (Site::new(2, 1, 2 * MIB), tempfile::tempdir().unwrap());
    let [here, there] = ["here", "there"]
        .map(|it| replicas(long_timeouts(1)).last_primary_file(folder.path().join(it)));
    let refusal = "may hold acknowledged writes";
    let (_, mut data) = site.filled(&here);
    assert!(contents(&site.open(&here, bit(0)).unwrap()) == Ok(data.clone()));
    assert_refused(site.open(&there, bit(0)), refusal);
    assert_refused(site.open(&here, bit(1)), refusal);

    change(&site.open(&there, !0).unwrap(), &mut data, 0, 4096);
    assert_refused(site.open(&here, bit(0)), refusal);

    let array = site.open(&here, !0).unwrap();
    change(&array, &mut data, 0, 4096);
    site.assert_identical(&array, &data);
    array.fail("0").unwrap();
    change(&array, &mut data, 0, 4096);
    drop(array);
    assert_refused(site.open(&here, bit(0)), refusal);
}

#[test]
fn a_mirror_becomes_replicas_for_good_and_no_other_array_does() {
    let site = Site::new(3, 3, 2 * MIB);
    assert_refused(site.open(&replicas(long_timeouts(4)), !0), "give from 1 to 3");
    assert_refused(
        site.open(&replicas(long_timeouts(2)).atomic_sectors(true), !0),
        "atomic sectors",
    );
    assert_refused(site.open(&options(Level::Raid5).quorum(long_timeouts(2)), !0), "for raid1");
    let (array, mut data) = site.filled(&options(Level::Raid1));
    assert_refused(array.set_quorum(long_timeouts(2)), "it has none");
    drop(array);
    change(&site.open(&replicas(long_timeouts(2)), !0).unwrap(), &mut data, 0, 4096);
    assert_refused(site.open(&options(Level::Raid1), bit(0)), "may hold acknowledged writes");
    assert_eq!(site.open(&options(Level::Raid1), !0).unwrap().status().write_quorum, Some(2));
}
