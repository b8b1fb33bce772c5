//! Random reads on many disks at once, from one thread.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use blkio::ReqFlags;

use super::client::{Client, Done, Options};
use crate::rng::Rng;

const REQUEST_LEN: usize = 4096;

/// Clients that each keep their queue full. They have requests in flight between measurements too.
pub struct Fleet {
    clients: Vec<(Client, Vec<Done>)>,
    rng: Rng,
}

impl Fleet {
    /// One client for each socket.
    pub fn connect(sockets: &[PathBuf], options: Options) -> Result<Self> {
        let connect = |socket: &PathBuf| {
            let client = Client::connect(socket, options, REQUEST_LEN)?;
            let free = (0..client.slots).map(|slot| (slot, 0)).collect();
            Ok((client, free))
        };
        Ok(Self { clients: sockets.iter().map(connect).collect::<Result<_>>()?, rng: Rng::new(1) })
    }

    /// Reads for `length`, and returns each disk's completed requests a second.
    pub fn read_for(&mut self, length: Duration) -> Result<Vec<f64>> {
        let (start, mut counts) = (Instant::now(), vec![0; self.clients.len()]);
        while start.elapsed() < length {
            self.round(|disk, completed| counts[disk] += completed)?;
        }
        let seconds = start.elapsed().as_secs_f64();
        Ok(counts.into_iter().map(|count| count as f64 / seconds).collect())
    }

    /// Reads for as long as `goes_on` says, and returns the longest that any disk completed nothing.
    pub fn longest_gap(&mut self, mut goes_on: impl FnMut() -> Result<bool>) -> Result<Duration> {
        let (mut last, mut longest) = (vec![Instant::now(); self.clients.len()], Duration::ZERO);
        while goes_on()? {
            let now = Instant::now();
            self.round(|disk, completed| {
                longest = longest.max(now - last[disk]);
                if completed > 0 {
                    last[disk] = now;
                }
            })?;
        }
        Ok(longest)
    }

    /// Refills each disk's queue, and tells `note` how many of its requests have completed.
    fn round(&mut self, mut note: impl FnMut(usize, usize)) -> Result<()> {
        for (disk, (client, free)) in self.clients.iter_mut().enumerate() {
            for (slot, result) in free.drain(..) {
                ensure!(result == 0, "a read failed with {result}");
                let offset = (self.rng.below(client.span / REQUEST_LEN) * REQUEST_LEN) as u64;
                let buffer = client.buffer(slot).as_mut_ptr();
                client.queue(slot).read(offset, buffer, REQUEST_LEN, slot, ReqFlags::empty());
            }
            client.collect(free)?;
            note(disk, free.len());
        }
        Ok(())
    }
}
