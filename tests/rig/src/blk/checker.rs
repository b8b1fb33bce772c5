//! Keeps requests that do not overlap in flight, and judges each completion.

use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use blkio::{ReqFlags, iovec};

use super::buffer::{BUFFER_LEN, Layout, Limits, MAX_REQUEST, MAX_SEGMENTS};
use super::client::{Client, Options};
use super::model::{Geometry, Kind, Model, Request, pattern};
use crate::rng::Rng;

struct Flight {
    request: Request,
    layout: Layout,
    /// libblkio borrows these while the request waits for room in the ring.
    iovecs: Vec<iovec>,
}

/// A connection that checks every byte. The first wrong one is an error.
pub struct Checker {
    client: Client,
    flights: Vec<Option<Flight>>,
    geometry: Geometry,
    limits: Limits,
    rng: Rng,
}

impl Checker {
    /// Connects to the back end at `socket`.
    pub fn connect(socket: &Path, options: Options) -> Result<Self> {
        let client = Client::connect(socket, options, BUFFER_LEN)?;
        let (span, block) = (client.span, client.block_size);
        let limits = Limits {
            align: 512,
            count: client.max_segments()?.min(MAX_SEGMENTS),
            len: client.max_segment_len()?.min(MAX_REQUEST) / block * block,
        };
        ensure!(limits.len > 0, "the back end's size_max is smaller than a block");
        let geometry = Geometry {
            span,
            block,
            max_transfer: MAX_REQUEST.min(limits.count * limits.len).min(span),
            max_write_zeroes: client.max_write_zeroes()?,
        };
        let flights = (0..client.slots).map(|_| None).collect();
        Ok(Self { client, flights, geometry, limits, rng: Rng::new(0) })
    }

    /// From now on, segments start and end at any byte, not only at multiples of 512.
    pub fn unalign_segments(&mut self) {
        self.limits.align = 1;
    }

    /// The bytes in use: the disk's capacity, or [`Options::span`] if that is less.
    pub fn span(&self) -> usize {
        self.geometry.span
    }

    /// The disk's logical block size.
    pub fn block_size(&self) -> usize {
        self.geometry.block
    }

    /// Overwrites the span with the [`pattern`] for `seed`, then flushes.
    pub fn fill(&mut self, seed: u64) -> Result<()> {
        self.sweep(Kind::Write, |disk| pattern(seed, disk))?;
        self.flush()
    }

    /// Checks that the span holds the [`pattern`] for `seed`.
    pub fn check(&mut self, seed: u64) -> Result<()> {
        self.sweep(Kind::Read, |disk| pattern(seed, disk))
    }

    /// Overwrites the span, then checks `count` random reads, writes, zeroings and
    /// flushes against a model. Returns what the span holds at the end, flushed.
    pub fn verify(&mut self, seed: u64, count: usize) -> Result<Vec<u8>> {
        let mut model = Model::new(seed, self.geometry);
        self.rng = Rng::new(!seed);
        self.sweep(Kind::Write, |disk| model.content[disk].to_vec())?;
        for _ in 0..count {
            self.submit(model.next_request())?;
        }
        self.sweep(Kind::Read, |disk| model.content[disk].to_vec())?;
        self.flush()?;
        Ok(model.content)
    }

    fn flush(&mut self) -> Result<()> {
        self.submit(Request::FLUSH)?;
        self.drain()
    }

    /// Reads or writes the whole span in order.
    fn sweep(&mut self, kind: Kind, content: impl Fn(Range<usize>) -> Vec<u8>) -> Result<()> {
        let Geometry { span, max_transfer, .. } = self.geometry;
        for start in (0..span).step_by(max_transfer) {
            let disk = start..span.min(start + max_transfer);
            self.submit(Request { kind, data: content(disk.clone()), disk })?;
        }
        self.drain()
    }

    fn submit(&mut self, request: Request) -> Result<()> {
        let slot = self.wait_for_room(&request.disk)?;
        let layout = Layout::random(request.data.len(), self.limits, &mut self.rng);
        let buffer = self.client.buffer(slot);
        if request.kind == Kind::Read {
            // No byte can then be right by being left alone.
            let complement: Vec<u8> = request.data.iter().map(|byte| !byte).collect();
            layout.lay_out(&complement, buffer);
        } else {
            layout.lay_out(&request.data, buffer);
        }
        let base = buffer.as_mut_ptr();
        let to_iovec = |segment: &Range<usize>| iovec {
            iov_base: base.wrapping_add(segment.start).cast(),
            iov_len: segment.len(),
        };
        let iovecs = layout.segments().iter().map(to_iovec).collect();

        let Flight { request, iovecs, .. } =
            self.flights[slot].insert(Flight { request, layout, iovecs });
        let (offset, len) = (request.disk.start as u64, request.disk.len() as u64);
        let (iovecs, count) = (iovecs.as_ptr(), iovecs.len().try_into()?);
        let (queue, plain) = (self.client.queue(slot), ReqFlags::empty());
        match request.kind {
            Kind::Read => queue.readv(offset, iovecs, count, slot, plain),
            Kind::Write => queue.writev(offset, iovecs, count, slot, plain),
            Kind::Zero { unmap: true } => queue.write_zeroes(offset, len, slot, plain),
            Kind::Zero { unmap: false } => {
                queue.write_zeroes(offset, len, slot, ReqFlags::NO_UNMAP);
            }
            Kind::Flush => queue.flush(slot, plain),
        }
        Ok(())
    }

    /// Waits until a slot is free and nothing in flight touches `disk`.
    fn wait_for_room(&mut self, disk: &Range<usize>) -> Result<usize> {
        let overlaps = |other: &Flight| {
            other.request.disk.start < disk.end && disk.start < other.request.disk.end
        };
        loop {
            match self.flights.iter().position(Option::is_none) {
                Some(slot) if !self.flights.iter().flatten().any(overlaps) => return Ok(slot),
                _ => self.reap()?,
            }
        }
    }

    fn drain(&mut self) -> Result<()> {
        while self.flights.iter().any(Option::is_some) {
            self.reap()?;
        }
        Ok(())
    }

    fn reap(&mut self) -> Result<()> {
        let mut done = Vec::new();
        self.client.reap(&mut done)?;
        for (slot, result) in done {
            let Flight { request, layout, .. } =
                self.flights[slot].take().context("a request completed twice")?;
            let verdict = match result {
                // A write, too, must leave its buffer as it was.
                0 => layout.inspect(&request.data, self.client.buffer(slot)),
                _ => Err(std::io::Error::from_raw_os_error(-result).into()),
            };
            verdict.with_context(|| {
                format!("{:?} of {:?} in {:?}", request.kind, request.disk, layout.segments())
            })?;
        }
        Ok(())
    }
}
