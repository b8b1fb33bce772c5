//! Persistent memory that loses power.
//!
//! The kernels report each line that they stream, and each fence. Nothing else ever lasts. Of the
//! lines since the last fence, any 8-byte words may have arrived.

#![expect(unsafe_code, reason = "it reads and fills mappings")]

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use fastrand::Rng;

use super::crashes::Medium;
use crate::kernels::{Fence, LINE};
use crate::{Member, Pmem};

struct Line {
    device: usize,
    offset: usize,
    bytes: [u8; LINE],
}

#[derive(Default)]
struct Trace {
    /// Each device's address, and their length.
    starts: Vec<usize>,
    size: usize,
    lines: Vec<Line>,
    fenced: usize,
    /// How many lines had been streamed, and how many fenced.
    moments: Vec<(usize, usize)>,
}

thread_local! {
    static TRACE: RefCell<Option<Rc<RefCell<Trace>>>> = const { RefCell::new(None) };
    static UNUSED: RefCell<Vec<Arc<Pmem>>> = const { RefCell::new(Vec::new()) };
    /// Fences of this kind do nothing.
    pub(super) static TAKEN_OUT: Cell<Option<Fence>> = const { Cell::new(None) };
}

#[inline]
pub(crate) fn streamed(address: *const u8) {
    TRACE.with_borrow(|trace| {
        let Some(mut trace) = trace.as_ref().map(|trace| trace.borrow_mut()) else { return };
        let holds = |start: &usize| address.addr().wrapping_sub(*start) < trace.size;
        let device = trace.starts.iter().position(holds).expect("a line outside the devices");
        // SAFETY: the line was just written.
        let bytes = unsafe { address.cast::<[u8; LINE]>().read() };
        let offset = address.addr() - trace.starts[device];
        trace.lines.push(Line { device, offset, bytes });
    });
}

pub(crate) fn fenced(what: Fence) {
    if let Some(trace) = TRACE.with_borrow(Clone::clone) {
        let trace = &mut *trace.borrow_mut();
        trace.moments.push((trace.lines.len(), trace.fenced));
        if TAKEN_OUT.get() != Some(what) {
            trace.fenced = trace.lines.len();
        }
    }
}

pub(super) struct Lines {
    devices: Vec<Arc<Pmem>>,
    trace: Rc<RefCell<Trace>>,
    /// What the devices durably held once this many lines were fenced. Only a recorded one has it.
    durable: (usize, Vec<Vec<u8>>),
}

impl Lines {
    fn holding(images: &[Vec<u8>]) -> Self {
        let size = images[0].len();
        let fill = |image: &Vec<u8>| {
            let unused = UNUSED
                .with_borrow_mut(Vec::pop)
                .filter(|p| bdev::Bdev::info(&**p).size() == size as u64);
            let pmem = unused.unwrap_or_else(|| Arc::new(Pmem::like_dax(size as u64)));
            // SAFETY: no array has the mapping, which has that length.
            unsafe { pmem.media.at(0, size).copy_from(image.as_ptr(), size) };
            pmem
        };
        let devices: Vec<_> = images.iter().map(fill).collect();
        let starts = devices.iter().map(|pmem| pmem.media.at(0, 0).addr()).collect();
        let trace = Rc::new(RefCell::new(Trace { starts, size, ..Trace::default() }));
        Self { devices, trace, durable: (0, Vec::new()) }
    }
}

impl Lines {
    /// What the devices hold. Nothing is running on them.
    pub(super) fn images(&self) -> Vec<Vec<u8>> {
        let size = self.trace.borrow().size;
        // SAFETY: the mapping has that length.
        let image =
            |p: &Arc<Pmem>| unsafe { std::slice::from_raw_parts(p.media.at(0, size), size) };
        self.devices.iter().map(|pmem| image(pmem).to_vec()).collect()
    }

    /// The first moment from `from` on at which something at or above `offset` is not yet fenced.
    pub(super) fn first_write_from(&self, from: usize, offset: u64) -> usize {
        let Trace { lines, moments, .. } = &*self.trace.borrow();
        let writes = |&(all, fenced): &(usize, usize)| {
            lines[fenced..all].iter().any(|line| line.offset as u64 >= offset)
        };
        from + moments[from..].iter().position(writes).unwrap()
    }
}

impl Drop for Lines {
    fn drop(&mut self) {
        TRACE.set(None);
        UNUSED.with_borrow_mut(|unused| unused.append(&mut self.devices));
    }
}

impl Medium for Lines {
    const NEEDS_FLUSH: bool = false;
    const ATOM: usize = 8;

    fn blank(count: usize, size: usize, _: u64) -> Self {
        Self::holding(&vec![vec![0; size]; count])
    }

    fn member(&self, device: usize) -> Member {
        Member::pmem(&device.to_string(), self.devices[device].clone())
    }

    fn record(&mut self) {
        self.durable = (0, self.images());
        TRACE.set(Some(self.trace.clone()));
    }

    fn moment(&self) -> usize {
        let trace = &mut *self.trace.borrow_mut();
        let now = (trace.lines.len(), trace.fenced);
        if trace.moments.last() != Some(&now) {
            trace.moments.push(now);
        }
        trace.moments.len() - 1
    }

    fn cut(&mut self, moment: usize, rng: &mut Rng) -> Self {
        TRACE.set(None);
        let trace = self.trace.borrow();
        let (streamed, fenced) = trace.moments[moment];
        for line in &trace.lines[self.durable.0..fenced] {
            self.durable.1[line.device][line.offset..][..LINE].copy_from_slice(&line.bytes);
        }
        self.durable.0 = fenced;
        let left = Self::holding(&self.durable.1);
        // Luck holds for a word, a line or a page, so that whole headers can overtake the rest.
        let (run, odds) = ([8, LINE, 4096][rng.usize(..3)], [16, 128, 128, 250][rng.usize(..4)]);
        let mut arrives = false;
        for line in &trace.lines[fenced..streamed] {
            for (index, word) in line.bytes.chunks(8).enumerate() {
                let offset = line.offset + 8 * index;
                if offset % run == 0 {
                    arrives = rng.u8(..) < odds;
                }
                if arrives {
                    let to = left.devices[line.device].media.at(offset as u64, 8);
                    // SAFETY: no array has the mapping.
                    unsafe { to.copy_from(word.as_ptr(), 8) };
                }
            }
        }
        left
    }
}
