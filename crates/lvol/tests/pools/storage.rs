//! A sparse disk behind a cache, which can fill up, go away, and drop what was not flushed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fmt, io};

use bdev::{Bdev, Channel, Info, IoError, Op, Opening, Request};

const SECTOR: u64 = 512;
const BLOCK: u64 = 4096;

/// `None` is zeros.
type Sector = Option<Arc<[u8]>>;

#[derive(Default)]
pub(crate) struct State {
    /// By offset.
    durable: BTreeMap<u64, Sector>,
    cached: BTreeMap<u64, Sector>,
    /// What the cache still shows of writes that a failed flush has dropped.
    stale: BTreeMap<u64, Sector>,
    blocks: BTreeSet<u64>,
    /// How many bytes it can allocate in all.
    pub(crate) capacity: u64,
    /// What every request fails with.
    pub(crate) outage: Option<IoError>,
    /// Whether flushes fail until that is cleared.
    has_failed: bool,
    /// How many flushes succeed before one drops the cache and fails.
    pub(crate) failure_in: Option<u32>,
    /// Whether a discard leaves the data, as under a cipher.
    pub(crate) ignores_discards: bool,
    pub(crate) requests: u64,
    /// How many more reservations are made before the next one has to wait.
    pub(crate) reservations_left: Option<u32>,
}

#[derive(Clone)]
pub(crate) struct Storage(Info, Arc<Mutex<State>>);

impl Storage {
    pub(crate) fn new(size: u64) -> Arc<Self> {
        let state = State { capacity: size, ..State::default() };
        let info = Info::new(size, bdev::BlockSize::B512).unwrap();
        Arc::new(Self(info, Arc::new(Mutex::new(state))))
    }

    /// Another disk that holds what this one would, if the power failed now.
    pub(crate) fn cut(&self, rng: &mut fastrand::Rng) -> Arc<Self> {
        let (disk, state) = (Self::new(self.0.size()), self.state());
        let survivors = state.cached.iter().filter(|_| rng.bool());
        let sectors = state.durable.iter().chain(survivors);
        disk.state().durable.extend(sectors.map(|(offset, data)| (*offset, data.clone())));
        disk
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.1.lock().unwrap()
    }
}

impl State {
    pub(crate) fn allocated(&self) -> u64 {
        self.blocks.len() as u64 * BLOCK
    }

    pub(crate) fn fill_up(&mut self) {
        self.capacity = self.allocated();
    }

    /// Fails the write-back of all that is cached. The next flush reports it.
    pub(crate) fn drop_writes(&mut self) {
        self.stale.append(&mut self.cached);
        self.has_failed = true;
    }

    pub(crate) fn evict(&mut self) {
        self.stale.clear();
    }

    /// Makes holes of the blocks that were allocated and never written, as a sparse copy does.
    pub(crate) fn make_sparse(&mut self) {
        let written = self.durable.iter().chain(&self.cached).filter(|(_, data)| data.is_some());
        self.blocks = written.map(|(offset, _)| offset / BLOCK).collect();
    }

    fn allocate(&mut self, range: &Range<u64>) -> Result<(), IoError> {
        let blocks = range.start / BLOCK..range.end.div_ceil(BLOCK);
        let new = blocks.clone().filter(|block| !self.blocks.contains(block)).count() as u64;
        if new > 0 && self.allocated() + new * BLOCK > self.capacity {
            return Err(IoError::NoSpace);
        }
        self.blocks.extend(blocks);
        Ok(())
    }

    fn punch(&mut self, range: &Range<u64>) {
        for layer in [&mut self.durable, &mut self.cached, &mut self.stale] {
            layer.extract_if(range.clone(), |_, _| true).for_each(drop);
        }
        let whole = range.start.div_ceil(BLOCK)..range.end / BLOCK;
        whole.for_each(|block| _ = self.blocks.remove(&block));
    }

    fn flush(&mut self) -> Result<(), IoError> {
        if self.failure_in == Some(0) {
            self.drop_writes();
        }
        self.failure_in = self.failure_in.and_then(|count| count.checked_sub(1));
        while let Some((offset, data)) = self.cached.pop_first() {
            self.stale.remove(&offset);
            self.durable.insert(offset, data);
        }
        if self.has_failed { Err(IoError::Os(5)) } else { Ok(()) }
    }

    fn serve(&mut self, request: &Request) -> Result<(), IoError> {
        self.requests += 1;
        self.outage.map_or(Ok(()), Err)?;
        let range = request.offset()..request.offset() + request.size();
        let sectors = range.clone().step_by(512).zip((0..).step_by(512));
        match request.op() {
            Op::Read => sectors.for_each(|(offset, at)| {
                let layers = [&self.cached, &self.stale, &self.durable];
                let data = layers.iter().find_map(|layer| layer.get(&offset)).cloned().flatten();
                request.data().write(at, data.as_deref().unwrap_or(&[0; 512])).unwrap();
            }),
            Op::Flush => return self.flush(),
            Op::Discard { .. } if self.ignores_discards => {}
            Op::Discard { .. } | Op::WriteZeroes { unmap: true, .. } => self.punch(&range),
            // A write that runs out of space has stored its first part.
            op => {
                for (offset, at) in sectors {
                    self.allocate(&(offset..offset + SECTOR))?;
                    let data = (op == Op::Write).then(|| {
                        let mut bytes = [0; 512];
                        request.data().read_into(at, &mut bytes).unwrap();
                        Arc::from(bytes)
                    });
                    self.cached.insert(offset, data);
                }
            }
        }
        if request.is_fua() && request.op() != Op::Read { self.flush() } else { Ok(()) }
    }
}

impl Bdev for Storage {
    fn info(&self) -> Info {
        self.0
    }

    fn open(&self, _: &Opening<'_>) -> io::Result<Box<dyn Channel>> {
        Ok(Box::new(Queue(self.clone(), Vec::new())))
    }

    fn free_space(&self) -> Option<u64> {
        let state = self.state();
        Some(state.capacity.saturating_sub(state.allocated()))
    }

    fn unallocated(&self) -> Option<u64> {
        Some(self.0.size() - self.state().allocated())
    }

    fn reserve(&self, range: Range<u64>) -> io::Result<()> {
        crate::eventually(|| self.state().reservations_left != Some(0));
        let mut state = self.state();
        state.reservations_left = state.reservations_left.map(|left| left - 1);
        state.allocate(&range).map_err(|_| io::ErrorKind::StorageFull.into())
    }

    fn clear_flush_failure(&self) {
        self.state().has_failed = false;
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Storage").finish_non_exhaustive()
    }
}

struct Queue(Storage, Vec<Request>);

impl Channel for Queue {
    fn submit(&mut self, request: Request) {
        self.1.push(request);
    }

    fn poll(&mut self, done: &mut Vec<Request>) {
        for mut request in self.1.drain(..) {
            request.set_result(self.0.state().serve(&request));
            done.push(request);
        }
    }
}
