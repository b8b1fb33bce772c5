//! Timed random I/O at a fixed depth, on the calling thread.
//!
//! On a fast back end the client is the limit, so any change to the work done
//! here for each request changes every figure.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use blkio::ReqFlags;

use super::client::{Client, Done, Options};
use crate::rng::Rng;

/// One request in this many is timed. A prime, so that it visits every slot.
const SAMPLE_EVERY: u32 = 17;

/// A run of requests at random, aligned offsets.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// The share of requests that are reads, from 0 to 100. The rest overwrite the disk.
    pub read_percent: usize,
    /// The bytes in each request.
    pub request_len: usize,
    /// How long to run before counting.
    pub warmup: Duration,
    /// How long to count for.
    pub length: Duration,
}

/// What a [`Load`] measured.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// Completed requests a second.
    pub iops: f64,
    /// The median time from submission to completion.
    pub median_latency: Duration,
}

impl Load {
    /// Connects, runs and disconnects. Any failed request is an error.
    pub fn run(&self, socket: &Path, options: Options) -> Result<Timing> {
        let Self { read_percent, request_len, warmup, length } = *self;
        let mut client = Client::connect(socket, options, request_len)?;
        ensure!(
            request_len.is_multiple_of(client.block_size) && request_len <= client.span,
            "requests of {request_len} bytes do not suit this disk"
        );
        let mut rng = Rng::new(1);
        (0..client.slots).for_each(|slot| rng.fill(client.buffer(slot)));

        let places = client.span / request_len;
        let mut free: Vec<Done> = (0..client.slots).map(|slot| (slot, 0)).collect();
        let mut sent_at: Vec<Option<Instant>> = vec![None; client.slots];
        let mut latencies = Vec::with_capacity(1 << 20);
        let (mut completed, mut failed, mut until_sample) = (0, 0, 1);
        let (mut start, mut warm) = (Instant::now(), false);
        let elapsed = loop {
            for &(slot, _) in &free {
                until_sample -= 1;
                if until_sample == 0 {
                    until_sample = SAMPLE_EVERY;
                    sent_at[slot] = Some(Instant::now());
                }
                let offset = (rng.below(places) * request_len) as u64;
                let buffer = client.buffer(slot).as_mut_ptr();
                if rng.below(100) < read_percent {
                    client.queue(slot).read(offset, buffer, request_len, slot, ReqFlags::empty());
                } else {
                    client.queue(slot).write(offset, buffer, request_len, slot, ReqFlags::empty());
                }
            }
            client.reap(&mut free)?;
            completed += free.len();
            // The clock is read only for a batch that holds a timed request.
            let mut now = None;
            for &(slot, result) in &free {
                failed += usize::from(result != 0);
                if let Some(sent) = sent_at[slot].take() {
                    latencies.push(*now.get_or_insert_with(Instant::now) - sent);
                }
            }
            match now {
                Some(now) if warm && now - start >= length => break now - start,
                Some(now) if !warm && now - start >= warmup => {
                    (start, warm, completed) = (now, true, 0);
                    latencies.clear();
                }
                _ => {}
            }
        };

        let mut in_flight = client.slots - free.len();
        while in_flight > 0 {
            client.reap(&mut free)?;
            in_flight -= free.len();
            failed += free.iter().filter(|(_, result)| *result != 0).count();
        }
        ensure!(failed == 0, "{failed} requests failed");

        let middle = latencies.len() / 2;
        let median_latency = *latencies.select_nth_unstable(middle).1;
        Ok(Timing { iops: completed as f64 / elapsed.as_secs_f64(), median_latency })
    }
}
