//! Passes over a disk in order, on the calling thread.

use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use blkio::ReqFlags;

use super::client::{Client, Done, Options};

/// One pass of writes over a part of a disk.
#[derive(Clone, Debug)]
pub struct Sweep {
    /// The bytes of the disk that it covers.
    pub range: Range<usize>,
    /// The bytes in each request.
    pub request_len: usize,
    /// The pattern that is written everywhere.
    pub byte: u8,
    /// Whether it ends with a flush.
    pub flushes: bool,
}

impl Sweep {
    /// Connects, writes and disconnects, and returns how long the requests took. Any failed one is
    /// an error.
    pub fn run(&self, socket: &Path, options: Options) -> Result<Duration> {
        self.write_at(self.offsets(), socket, options)
    }

    /// Sweeps the disk one request at a time, with a flush after each if it [`flushes`](Self::flushes).
    pub fn run_one_by_one(&self, socket: &Path) -> Result<Duration> {
        let mut client = Client::connect(socket, Options::default(), self.request_len)?;
        client.buffer(0).fill(self.byte);
        let (start, mut done) = (Instant::now(), Vec::new());
        let mut finish = |client: &mut Client| {
            client.reap(&mut done)?;
            ensure!(done == [(0, 0)], "a request failed");
            Ok(())
        };
        for offset in self.offsets() {
            let (buffer, len) = (client.buffer(0).as_mut_ptr(), self.request_len);
            client.queue(0).write(offset as u64, buffer, len, 0, ReqFlags::empty());
            finish(&mut client)?;
            if self.flushes {
                client.queue(0).flush(0, ReqFlags::empty());
                finish(&mut client)?;
            }
        }
        Ok(start.elapsed())
    }

    /// [`run`](Self::run) again and again on one connection, for as long as `goes_on` says.
    pub fn repeat(
        &self,
        socket: &Path,
        options: Options,
        goes_on: impl Fn() -> bool,
    ) -> Result<()> {
        let offsets = self.offsets().cycle().take_while(|_| goes_on());
        self.write_at(offsets, socket, options).map(drop)
    }

    fn offsets(&self) -> impl Iterator<Item = usize> + Clone {
        self.range.clone().step_by(self.request_len)
    }

    fn write_at(
        &self,
        mut offsets: impl Iterator<Item = usize>,
        socket: &Path,
        options: Options,
    ) -> Result<Duration> {
        let mut client = Client::connect(socket, options, self.request_len)?;
        (0..client.slots).for_each(|slot| client.buffer(slot).fill(self.byte));
        let mut free: Vec<Done> = (0..client.slots).map(|slot| (slot, 0)).collect();
        let (start, mut in_flight, mut flushes) = (Instant::now(), 0, self.flushes);
        loop {
            ensure!(free.iter().all(|&(_, result)| result == 0), "a request failed");
            for (&(slot, _), offset) in free.iter().zip(&mut offsets) {
                let (buffer, len) = (client.buffer(slot).as_mut_ptr(), self.request_len);
                client.queue(slot).write(offset as u64, buffer, len, slot, ReqFlags::empty());
                in_flight += 1;
            }
            if in_flight == 0 {
                if !std::mem::take(&mut flushes) {
                    return Ok(start.elapsed());
                }
                client.queue(0).flush(0, ReqFlags::empty());
                in_flight = 1;
            }
            client.reap(&mut free)?;
            in_flight -= free.len();
        }
    }
}

/// Connects, and returns all that the disk holds.
pub fn read_whole(socket: &Path) -> Result<Vec<u8>> {
    const STEP: usize = 256 << 10;
    let mut client =
        Client::connect(socket, Options { read_only: true, ..Options::default() }, STEP)?;
    let (mut content, mut done) = (Vec::with_capacity(client.span), Vec::new());
    for offset in (0..client.span).step_by(STEP) {
        let (buffer, len) = (client.buffer(0).as_mut_ptr(), STEP.min(client.span - offset));
        client.queue(0).read(offset as u64, buffer, len, 0, ReqFlags::empty());
        client.reap(&mut done)?;
        ensure!(done == [(0, 0)], "the read at {offset} failed");
        content.extend_from_slice(&client.buffer(0)[..len]);
    }
    Ok(content)
}
