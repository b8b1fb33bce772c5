//! What the schedulers promise besides right answers.

use std::iter::from_fn;

use mbuf_crypto::*;

use crate::{HASHES, cpus, oracle};

const KEY: [u8; 16] = [3; 16];
const IV: [u8; 16] = [4; 16];

#[test]
fn a_job_is_whole_when_it_comes_back_and_its_buffer_can_be_used_again() {
    for cpu in cpus() {
        let key = AesKey::with_cpu(&KEY, cpu).unwrap();
        let (plain, mut storage) = ([7; 400], [[0; 400]; 18]);
        let mut pool: Vec<&mut [u8]> = storage.iter_mut().map(|slot| &mut slot[..]).collect();
        let mut scheduler = OutOfOrder::new();
        for len in (0..600).map(|index| index * 7 % 26 * 16) {
            let data = InOut::between(&plain[..len], pool.pop().unwrap()).unwrap();
            if let Some((job, len)) =
                scheduler.submit(CbcEncrypt::new(&key, IV, data).unwrap(), len)
            {
                let output = job.into_output();
                assert_eq!(output[..len], oracle::cbc(&KEY, IV, &plain[..len]), "{cpu:?}");
                output.fill(0);
                pool.push(output);
            }
        }
    }
}

#[test]
fn a_full_ring_finishes_a_long_job_that_holds_up_short_ones() {
    for (cpu, depth) in cpus().into_iter().flat_map(|cpu| [(cpu, 5), (cpu, 256)]) {
        let key = AesKey::with_cpu(&KEY, cpu).unwrap();
        let (mut long, mut short) = (vec![0; 40_000], vec![[0; 16]; 600]);
        let buffers = [&mut long[..]].into_iter().chain(short.iter_mut().map(|one| &mut one[..]));
        let (mut scheduler, mut order) = (InOrder::with_depth(depth).unwrap(), Vec::new());
        for (index, buffer) in buffers.enumerate() {
            order.extend(scheduler.submit(CbcEncrypt::new(&key, IV, buffer).unwrap(), index));
            assert!(scheduler.len() < depth);
        }
        order.extend(from_fn(|| scheduler.flush()));
        assert!(order.into_iter().map(|(_, index)| index).eq(0..=600));
        assert_eq!(long, oracle::cbc(&KEY, IV, &[0; 40_000]));
    }
}

#[test]
fn a_scheduler_can_move_to_another_thread_with_jobs_in_its_lanes() {
    for cpu in cpus() {
        let key = HmacKey::with_cpu(Hash::Sha1, &KEY, cpu);
        let (message, mut tags) = ([1; 100], [[0; 20]; 3]);
        let mut scheduler = Box::new(OutOfOrder::new());
        for tag in &mut tags {
            let _ = scheduler.submit(Digest::hmac(&key, &message, tag).unwrap(), ());
        }
        let mut moved = std::mem::take(&mut *scheduler);
        std::thread::scope(|scope| drop(scope.spawn(move || while moved.flush().is_some() {})));
        let expected = oracle::hmac(Hash::Sha1, &KEY, &message);
        assert!(tags.iter().all(|tag| tag[..] == expected), "{cpu:?}");
    }
}

#[test]
fn a_scheduler_that_is_dropped_or_leaked_abandons_its_jobs() {
    let (cipher, macs) = (AesKey::new(&KEY).unwrap(), HASHES.map(|hash| HmacKey::new(hash, &KEY)));
    let (mut packet, mut tags) = ([0; 32], [[0; 12]; 2]);
    for (mac, tag) in macs.iter().zip(&mut tags) {
        let data = InOut::between(&[0; 32], &mut packet).unwrap();
        CbcHmacSeal::new(&cipher, mac, IV, data, 0, tag).unwrap().run();
    }
    for leak in [false, true] {
        // Of two hash functions, since one job would stay out of the lanes and two might fill them.
        let (mut copies, mut scheduler) = ([(packet, Ok(())); 2], InOrder::new());
        for ((copy, verdict), (mac, tag)) in copies.iter_mut().zip(macs.iter().zip(&tags)) {
            let job = CbcHmacOpen::new(&cipher, mac, IV, &mut copy[..], 0, tag, verdict);
            drop(scheduler.submit(job.unwrap(), ()));
        }
        let held = scheduler.len();
        if leak {
            std::mem::forget(scheduler)
        } else {
            drop(scheduler)
        }
        // Without lanes, a job is done as soon as it has company.
        if Cpu::detect().has(Feature::Sse41) {
            assert_eq!((held, copies), (2, [(packet, Err(Error::Forged)); 2]));
        }
    }
}

#[test]
fn a_finished_digest_matches_only_the_whole_of_the_right_tag() {
    let (key, mut tag) = (HmacKey::new(Hash::Sha256, &KEY), [0; 16]);
    let mut scheduler = OutOfOrder::new();
    let _ = scheduler.submit(Digest::hmac(&key, b"text", &mut tag).unwrap(), ());
    let (job, ()) = scheduler.flush().unwrap();
    let right = oracle::hmac(Hash::Sha256, &KEY, b"text");
    assert!(job.matches(&right[..16]));
    for wrong in [&right[..15], &right[..17], &right[1..17], &[]] {
        assert!(!job.matches(wrong));
    }
}

#[test]
fn a_digest_that_has_not_run_does_not_match_what_its_buffer_held() {
    let (key, mut tag) = (HmacKey::new(Hash::Sha256, &KEY), [0; 16]);
    assert!(!Digest::hmac(&key, b"text", &mut tag).unwrap().matches(&[0; 16]));
}
