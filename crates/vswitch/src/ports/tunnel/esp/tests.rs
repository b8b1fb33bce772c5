//! Sequence numbers through restarts, accidents to their records, and their own ends.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use arrayvec::ArrayVec;
use tempfile::TempDir;

use super::counter::{END, FIRST_LEAD, MAX_LEAD};
use super::record::{Owner, Record, Role};
use super::*;
use crate::{Reason, Saved};

const HERE: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));
const THERE: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 2));
const CIPHERS: [Cipher; 3] = [Cipher::AesGcm, Cipher::AesCbcHmacSha1, Cipher::AesCbcHmacSha256];

/// The key from here to there. Its AES key is 16 times `byte`.
fn key(cipher: Cipher, is_extended: bool, byte: u8) -> key_list::Key {
    let hex = |byte: u8, len| format!("{byte:02x}").repeat(len);
    let secret = |byte| match cipher.hash() {
        None => hex(byte, 20),
        Some(hash) => format!("{} {}", hex(byte, 16), hex(9, hash.digest_len())),
    };
    let text = format!("{HERE} {THERE} 256 {}\n{THERE} {HERE} 256 {}", secret(byte), secret(0));
    let esp =
        Esp::new(text.as_bytes(), Path::new("")).cipher(cipher).extended_sequence(is_extended);
    key_list::parse(&esp, HERE, &[THERE]).unwrap().swap_remove(0)
}

fn owner() -> Owner {
    key(Cipher::AesGcm, true, 1).owner
}

struct Host(TempDir);

impl Host {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The one file in `folder` with this extension.
    fn file(&self, folder: &str, extension: &str) -> PathBuf {
        let mut all = fs::read_dir(self.path(folder)).unwrap().map(|entry| entry.unwrap().path());
        all.find(|path| path.extension().unwrap() == extension).unwrap()
    }

    fn counter(&self, second: Option<&str>) -> Result<Counter, String> {
        let second = second.map(|name| self.path(name));
        Counter::open(owner(), &self.path("state"), second.as_deref()).map_err(|error| error.cause)
    }

    fn inbound(&self, cipher: Cipher) -> Inbound {
        let key_list::Key { owner, association, .. } = key(cipher, true, 1);
        Inbound {
            association,
            guard: ReplayGuard::open(owner, &self.path("state")).unwrap().into(),
        }
    }
}

/// Takes every number that is reserved, and returns the first that is not.
fn drain(counter: &Counter) -> u64 {
    while counter.take(END, Waker::noop()).is_some() {}
    counter.peek()
}

fn spoil(path: &Path, offset: u64) {
    record::private().open(path).unwrap().write_all_at(b"torn", offset + 72).unwrap();
}

fn seal(association: &Association, sequence: u64) -> Vec<u8> {
    let mut packet = vec![5; association.cipher.sealed_len(100)];
    let unsealed = Unsealed { association, sequence, payload: 100, packet: &mut packet };
    Sealer::new().unwrap().seal(&mut [unsealed]).unwrap();
    packet
}

fn receive(key: &Inbound, sequence: u64) -> Result<(), Reason> {
    let mut packet = seal(&key.association, sequence);
    let mut burst = ArrayVec::from_iter([Sealed::new(key, &mut packet)?]);
    open(&mut burst);
    burst.remove(0).into_datagram().map(|datagram| assert_eq!(datagram, [5; 100]))
}

#[test]
fn no_number_is_given_before_it_is_on_the_disk_nor_again_after_either_half_is_lost() {
    for offset in [0, 4096] {
        let host = Host::new();
        let counter = host.counter(None).unwrap();
        assert_eq!((counter.peek(), drain(&counter)), (1, 1 + FIRST_LEAD));
        counter.top_up();
        let used = drain(&counter);
        assert!(used > 1 + FIRST_LEAD);
        drop(counter);
        assert_eq!(host.counter(None).unwrap().peek(), used);

        let used = drain(&host.counter(None).unwrap());
        spoil(&host.file("state", "sent"), offset);
        assert!((used..=used + MAX_LEAD).contains(&host.counter(None).unwrap().peek()));
        for offset in [0, 4096] {
            spoil(&host.file("state", "sent"), offset);
        }
        assert!(host.counter(None).err().unwrap().contains("is damaged"));
    }
}

/// The counter that a process would have after it took over `counter`.
fn successor(counter: &Counter) -> Counter {
    let mut fds = Vec::new();
    let saved = counter.save(&mut fds).unwrap();
    Counter::adopt(owner(), (Path::new("gone"), None), &saved, &Saved { state: (), fds }).unwrap()
}

#[test]
fn two_processes_that_share_a_counter_give_no_number_twice_and_leave_its_mark_ahead() {
    let host = Host::new();
    let old = host.counter(Some("keys")).unwrap();
    let new = successor(&old);
    let take = |counter: &Counter| -> Vec<_> {
        let take = |_| {
            counter.take(END, Waker::noop()).or_else(|| {
                counter.top_up();
                None
            })
        };
        (0..FIRST_LEAD).filter_map(take).collect()
    };
    let mut given = std::thread::scope(|scope| {
        let other = scope.spawn(|| take(&old));
        [take(&new), other.join().unwrap()].concat()
    });
    given.sort_unstable();
    assert!(given.len() as u64 > FIRST_LEAD && given.iter().copied().eq(1..new.peek()));

    // Either goes on alone, and the key stays locked for as long as it does.
    drop(successor(&new));
    drop(old);
    fs::remove_dir_all(host.path("state")).unwrap();
    assert!(host.counter(Some("keys")).err().unwrap().contains("in use"));
    let reserved = drain(&new);
    new.top_up();
    let used = drain(&new);
    drop(new);
    assert!(used > reserved);
    assert_eq!(host.counter(Some("keys")).unwrap().peek(), used);
}

#[test]
fn a_successor_takes_just_the_numbers_that_its_predecessor_had_not() {
    let host = Host::new();
    let old = host.inbound(Cipher::AesGcm);
    let mut fds = Vec::new();
    let saved = old.guard.save(&mut fds).unwrap();
    let from = Saved { state: (), fds };
    let [exact, stale] = [(); 2].map(|()| Inbound {
        association: key(Cipher::AesGcm, true, 1).association,
        guard: ReplayGuard::adopt(owner(), Path::new("gone"), &saved, &from).unwrap().into(),
    });
    receive(&old, 10).unwrap();
    let early = old.guard.save_window();
    receive(&old, 20).unwrap();
    exact.guard.restore_window(Some(&old.guard.save_window()));
    stale.guard.restore_window(Some(&early));
    let replayed = Err(Reason::Replayed);
    assert_eq!([10, 15, 20].map(|n| receive(&exact, n)), [replayed, Ok(()), replayed]);
    assert_eq!([15, 20, 21].map(|n| receive(&stale, n)), [replayed, replayed, Ok(())]);
}

#[test]
fn the_second_record_stands_in_for_a_state_that_is_lost_or_set_back() {
    let host = Host::new();
    drop(host.counter(Some("keys")).unwrap());
    let backup = fs::read(host.file("state", "sent")).unwrap();
    let reserved = host.counter(Some("keys")).unwrap().peek() + FIRST_LEAD;
    fs::write(host.file("state", "sent"), backup).unwrap();
    assert_eq!(host.counter(Some("keys")).unwrap().peek(), reserved);
    fs::remove_dir_all(host.path("state")).unwrap();
    assert_eq!(host.counter(Some("keys")).unwrap().peek(), reserved + FIRST_LEAD);
}

#[test]
fn the_second_record_follows_a_key_file_that_moves_or_loses_it() {
    let host = Host::new();
    let counter = host.counter(Some("keys")).unwrap();
    for folder in ["keys/../keys", "moved"] {
        counter.keep_record_in(&host.path(folder)).unwrap();
    }
    fs::remove_dir_all(host.path("moved")).unwrap();
    counter.keep_record_in(&host.path("moved")).unwrap();
    drain(&counter);
    counter.top_up();
    let used = drain(&counter);
    drop(counter);
    for folder in ["moved", "keys"] {
        fs::remove_dir_all(host.path("state")).unwrap();
        assert_eq!(host.counter(Some(folder)).unwrap().peek(), used, "{folder}");
    }

    let counter = host.counter(None).unwrap();
    Record::create(&host.path("ahead"), owner(), Role::Sent, 1 << 30).unwrap();
    counter.keep_record_in(&host.path("ahead")).unwrap();
    assert_eq!(counter.take(END, Waker::noop()), Some(1 << 30));
}

#[test]
fn a_key_is_refused_to_a_second_user_and_to_another_sender() {
    let host = Host::new();
    let _first = host.counter(Some("keys")).unwrap();
    let elsewhere = Counter::open(owner(), &host.path("other"), Some(&host.path("keys")));
    assert!(elsewhere.err().unwrap().cause.contains("in use by another port or daemon"));
    let reversed = ReplayGuard::open(Owner { sender: THERE, ..owner() }, &host.path("state"));
    assert!(reversed.err().unwrap().cause.contains("192.0.2.1 has sent with it"));
}

/// It was made for the AES key of sixteen 1s, from 192.0.2.1, with marks of 5,000,000 and 6,000,000.
#[test]
fn the_golden_record_is_read_and_as_a_copy_counts_only_beside_an_original() {
    const NAME: &str = "e75537958be234e91c59b913c2bc8da7.sent";
    let (host, golden) = (Host::new(), include_bytes!("../../../../tests/golden/esp-v1.sent"));
    fs::create_dir(host.path("state")).unwrap();
    fs::write(host.path("state").join(NAME), golden).unwrap();
    assert!(host.counter(Some("keys")).err().unwrap().contains("was copied or restored"));
    assert!(!host.path("keys").exists());

    Record::create(&host.path("keys"), owner(), Role::Sent, 7).unwrap();
    assert_eq!(host.counter(Some("keys")).unwrap().peek(), 6_000_000);
    assert_eq!(host.counter(None).unwrap().peek(), 6_000_000 + FIRST_LEAD);
}

/// For the same key, with marks of 10 and 20, and 30 as the latest.
#[test]
fn the_golden_records_of_a_receiver_are_read() {
    let seen = ("seen", &include_bytes!("../../../../tests/golden/esp-v1.seen")[..]);
    let latest = ("latest", &include_bytes!("../../../../tests/golden/esp-v1.latest")[..]);
    for (files, top) in [(&[seen][..], 20), (&[seen, latest], 30)] {
        let host = Host::new();
        fs::create_dir(host.path("state")).unwrap();
        for (extension, bytes) in files {
            let path = host.path(&format!("state/e75537958be234e91c59b913c2bc8da7.{extension}"));
            fs::write(path, bytes).unwrap();
        }
        let key = host.inbound(Cipher::AesGcm);
        assert_eq!([top, top + 1].map(|n| receive(&key, n)), [Err(Reason::Replayed), Ok(())]);
    }
}

#[test]
fn a_key_that_is_used_up_gives_way_to_the_next_and_never_wraps() {
    for (is_extended, end) in [(false, 1 << 32), (true, END)] {
        let host = Host::new();
        let keys = [1, 2].map(|byte| {
            let key_list::Key { owner, association, .. } = key(Cipher::AesGcm, is_extended, byte);
            Record::create(host.0.path(), owner, Role::Sent, end - 2).unwrap();
            Outbound {
                association,
                counter: Counter::open(owner, host.0.path(), None).unwrap().into(),
            }
        });
        let all = std::iter::from_fn(|| Outbound::next(&keys, Waker::noop())).take(9);
        assert_eq!(
            all.collect::<Vec<_>>(),
            [(0, end - 2), (0, end - 1), (1, end - 2), (1, end - 1)]
        );
        keys[1].counter.top_up();
        assert_eq!(Outbound::next(&keys, Waker::noop()), None);
    }
}

#[test]
fn ivs_differ_even_where_a_cloned_machine_repeats_a_sequence_number() {
    for cipher in CIPHERS {
        let association = key(cipher, true, 1).association;
        let iv = |_| seal(&association, 1)[8..cipher.header_len()].to_vec();
        assert!((0..8).map(iv).collect::<HashSet<_>>().len() >= 7, "{cipher:?}");
    }
}

#[test]
fn the_window_outlives_a_crash_exactly_and_a_power_cut_as_last_saved() {
    let host = Host::new();
    let key = host.inbound(Cipher::AesGcm);
    assert_eq!([0, 10].map(|n| receive(&key, n)), [Err(Reason::Replayed), Ok(())]);
    key.guard.record();
    receive(&key, 20).unwrap();
    drop(key);
    let key = host.inbound(Cipher::AesGcm);
    assert_eq!([20, 21].map(|n| receive(&key, n)), [Err(Reason::Replayed), Ok(())]);
    drop(key);
    fs::write(host.file("state", "latest"), [0x7f; 8]).unwrap();
    let key = host.inbound(Cipher::AesGcm);
    assert_eq!([10, 22].map(|n| receive(&key, n)), [Err(Reason::Replayed), Ok(())]);
}

#[test]
fn the_high_half_is_followed_across_a_wrap_and_found_again_after_a_long_absence() {
    const WRAP: u64 = 1 << 32;
    for cipher in CIPHERS {
        let host = Host::new();
        let key = host.inbound(cipher);
        for sequence in [WRAP - 3, WRAP + 1, WRAP - 1, WRAP] {
            assert_eq!(receive(&key, sequence), Ok(()), "{cipher:?} {sequence}");
        }
        assert_eq!(receive(&key, WRAP - 1), Err(Reason::Replayed));
        // The first looks like a number that is ahead, and the second like one that is behind.
        for start in [4 * WRAP + 9, 5 * WRAP - 9000] {
            let lost = (start..start + 99).position(|sequence| receive(&key, sequence).is_ok());
            assert!(lost.is_some_and(|lost| lost > 0), "{cipher:?} {start} {lost:?}");
        }
    }
}
