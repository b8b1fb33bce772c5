//! Sends a given series of requests, and times each of them.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use blkio::ReqFlags;

use super::client::{Client, Done, Options};
use crate::rng::Rng;

/// What a [`Request`] asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    /// Reads the range.
    Read,
    /// Writes random bytes to the range.
    Write,
    /// Zeroes the range, which the back end may free.
    Zero,
    /// Discards the range.
    Discard,
    /// Makes the completed writes durable. It has no range.
    Flush,
}

/// One request of a series.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Request {
    /// What it asks for.
    pub operation: Operation,
    /// The first byte of its range.
    pub offset: usize,
    /// The bytes in its range.
    pub len: usize,
    /// How many later requests may be sent before it has completed.
    pub overlap: usize,
}

impl Request {
    /// A flush that later requests do not wait for.
    pub const FLUSH: Self = Self::new(Operation::Flush, 0, 0);

    /// A request that later ones do not wait for.
    pub const fn new(operation: Operation, offset: usize, len: usize) -> Self {
        Self { operation, offset, len, overlap: usize::MAX }
    }
}

#[derive(Clone, Copy)]
struct InFlight {
    /// Its place in the series.
    index: usize,
    /// The place of the last request that may be sent before this one has completed.
    last_overlapping: usize,
    sent: Instant,
}

/// A connection that keeps as many requests in flight as its depth and their overlaps allow.
pub struct Player {
    client: Client,
    longest: usize,
    slots: Vec<Option<InFlight>>,
    done: Vec<Done>,
}

impl Player {
    /// Connects, with buffers for reads and writes of up to `longest` bytes.
    pub fn connect(socket: &Path, options: Options, longest: usize) -> Result<Self> {
        let mut client = Client::connect(socket, options, longest)?;
        let mut rng = Rng::new(1);
        (0..client.slots).for_each(|slot| rng.fill(client.buffer(slot)));
        Ok(Self { slots: vec![None; client.slots], client, longest, done: Vec::new() })
    }

    /// Sends `requests` in order and waits for all of them. It returns how long each took, in the
    /// same order. Any failed request is an error.
    pub fn play(&mut self, requests: impl IntoIterator<Item = Request>) -> Result<Vec<Duration>> {
        let mut latencies = Vec::new();
        for (index, request) in requests.into_iter().enumerate() {
            let slot = loop {
                match self.slot_for(index) {
                    Some(slot) => break slot,
                    None => self.reap(&mut latencies)?,
                }
            };
            self.send(slot, request)?;
            let last_overlapping = index.saturating_add(request.overlap);
            self.slots[slot] = Some(InFlight { index, last_overlapping, sent: Instant::now() });
            latencies.push(Duration::ZERO);
        }
        while self.slots.iter().any(Option::is_some) {
            self.reap(&mut latencies)?;
        }
        Ok(latencies)
    }

    /// A free slot, unless the request at `index` must wait for one that is in flight.
    fn slot_for(&self, index: usize) -> Option<usize> {
        let may_go = self.slots.iter().flatten().all(|it| index <= it.last_overlapping);
        self.slots.iter().position(Option::is_none).filter(|_| may_go)
    }

    fn send(&mut self, slot: usize, request: Request) -> Result<()> {
        let Request { operation, offset, len, .. } = request;
        let has_data = matches!(operation, Operation::Read | Operation::Write);
        ensure!(!has_data || len <= self.longest, "{request:?} is longer than its buffer");
        let (buffer, flags) = (self.client.buffer(slot).as_mut_ptr(), ReqFlags::empty());
        let (queue, offset) = (self.client.queue(slot), offset as u64);
        match operation {
            Operation::Read => queue.read(offset, buffer, len, slot, flags),
            Operation::Write => queue.write(offset, buffer, len, slot, flags),
            Operation::Zero => queue.write_zeroes(offset, len as u64, slot, flags),
            Operation::Discard => queue.discard(offset, len as u64, slot, flags),
            Operation::Flush => queue.flush(slot, flags),
        }
        Ok(())
    }

    fn reap(&mut self, latencies: &mut [Duration]) -> Result<()> {
        self.client.reap(&mut self.done)?;
        let now = Instant::now();
        for &(slot, result) in &self.done {
            let InFlight { index, sent, .. } =
                self.slots[slot].take().context("a request completed twice")?;
            ensure!(result == 0, "request {index} failed with error {}", -result);
            latencies[index] = now - sent;
        }
        Ok(())
    }
}
