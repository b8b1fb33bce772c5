//! Keeps the lanes of a hash kernel full.
//!
//! A lane runs through its message and on into its padded tail without a stop. HMAC's
//! outer hashes wait in lanes of their own and run together, straight from the inner
//! digests' words. So a job interrupts the kernel once, where the paper's does three times.

use std::mem::MaybeUninit;
use std::ptr;

use super::digest::outer_alone;
use super::tail::Tail;
use super::{BLOCK, Hash, HashWork, Pads, State};
use crate::Cpu;
use crate::kernels::{HashKernel, HashKernels, LaneSet, MAX_LANES, lanes_of, select};
use crate::secret::wipe;

/// A [`State`] in each lane: all the first halves, and then all the second.
#[repr(C, align(64))]
pub(crate) struct States(pub(crate) [[[u32; 4]; MAX_LANES]; 2]);

impl States {
    const ZERO: Self = Self([[[0; _]; _]; _]);

    #[inline(always)]
    fn get(&self, lane: usize) -> State {
        let [[a, b, c, d], [e, f, g, h]] = [self.0[0][lane], self.0[1][lane]];
        [a, b, c, d, e, f, g, h]
    }

    #[inline(always)]
    fn set(&mut self, lane: usize, state: &State) {
        let (halves, _) = state.as_chunks();
        self.0[0][lane] = halves[0];
        self.0[1][lane] = halves[1];
    }
}

impl Drop for States {
    fn drop(&mut self) {
        wipe(self.0.as_flattened_mut(), [0; _]);
    }
}

/// What a kernel hashes. Positions count back from the ends, so only `left` changes as it runs.
#[repr(C, align(64))]
pub(crate) struct InnerRegisters {
    pub(crate) states: States,
    /// Blocks to go, those of the tail included: at least one in a busy lane.
    pub(crate) left: [u32; MAX_LANES],
    /// The blocks in each lane's tail: one or two.
    pub(crate) tail_blocks: [u32; MAX_LANES],
    /// Where the message would end if its tail followed its whole blocks.
    pub(crate) message_end: [*const u8; MAX_LANES],
    /// Where the tail ends within `tails`. It is no pointer, since lanes may move.
    pub(crate) tail_end: [usize; MAX_LANES],
    /// The kernel's own note of each lane's next block.
    pub(crate) next: [*const u8; MAX_LANES],
    pub(crate) tails: [Tail; MAX_LANES],
}

impl InnerRegisters {
    /// The block of a busy `lane` that is `left` from its end.
    #[inline(always)]
    pub(crate) fn block(&self, lane: usize, left: u32) -> *const u8 {
        let tail_end = self.tails.as_ptr().cast::<u8>().wrapping_add(self.tail_end[lane]);
        let in_tail = left <= self.tail_blocks[lane];
        let end = std::hint::select_unpredictable(in_tail, tail_end, self.message_end[lane]);
        end.wrapping_sub(left as usize * BLOCK)
    }
}

impl Drop for InnerRegisters {
    fn drop(&mut self) {
        self.tails.iter_mut().for_each(Tail::wipe);
    }
}

/// HMACs that lack only their outer hash.
pub(crate) struct OuterRegisters {
    /// The states after the outer pad, and then the results.
    pub(crate) states: States,
    pub(crate) digests: States,
}

/// Lanes for each hash function. A job carries a `P`, which is handed to
/// `done` with the digest when it ends.
pub struct HashLanes<P>([Option<SameHash<P>>; 2]);

impl<P> Default for HashLanes<P> {
    #[inline]
    fn default() -> Self {
        Self([None, None])
    }
}

impl<P: Copy> HashLanes<P> {
    /// Gives `work` a lane. If that was the last, runs until one is free.
    ///
    /// # Safety
    /// The message is under 4 GiB. It and the key are live, and so are those of all unfinished
    /// work.
    #[inline(always)]
    pub(crate) unsafe fn start(
        &mut self,
        work: &HashWork<'_>,
        payload: P,
        mut done: impl FnMut(&P, &State),
    ) {
        let lanes = match &mut self.0[work.hash as usize] {
            Some(lanes) => lanes,
            unused => match SameHash::create(unused, work.cpu, work.hash) {
                Some(lanes) => lanes,
                None => return done(&payload, &HashWork { ..*work }.run_alone()),
            },
        };
        lanes.fill(work, payload);
        if lanes.busy == lanes.all {
            // SAFETY: the caller's promise.
            unsafe { lanes.run(lanes.kernels.wide, &mut done) };
        }
    }

    /// Takes a step toward ending jobs in lanes that are not full. Returns false if there was none.
    ///
    /// # Safety
    /// As for `start`.
    pub(crate) unsafe fn advance(&mut self, mut done: impl FnMut(&P, &State)) -> bool {
        let mut any = false;
        for lanes in self.0.iter_mut().flatten() {
            any |= lanes.busy != 0 || lanes.waiting != 0;
            // SAFETY: the caller's promise.
            unsafe { lanes.drain(&mut done) };
        }
        any
    }
}

struct SameHash<P> {
    inner: InnerRegisters,
    outer: OuterRegisters,
    hash: Hash,
    kernels: HashKernels,
    all: LaneSet,
    busy: LaneSet,
    /// Each lane's HMAC pads, or null for a plain hash.
    pads: [*const Pads; MAX_LANES],
    /// The payloads, which are initialised in busy lanes.
    payloads: [MaybeUninit<P>; MAX_LANES],
    /// How many outer lanes are in use, from the first.
    waiting: usize,
    /// The payloads of the outer lanes that are in use.
    outer_payloads: [MaybeUninit<P>; MAX_LANES],
}

impl<P: Copy> SameHash<P> {
    #[inline(never)]
    fn create(place: &mut Option<Self>, cpu: Cpu, hash: Hash) -> Option<&mut Self> {
        let kernels = select::hash(cpu, hash)?;
        Some(place.insert(Self {
            inner: InnerRegisters {
                states: States::ZERO,
                left: [0; _],
                tail_blocks: [0; _],
                message_end: [ptr::null(); _],
                tail_end: [0; _],
                next: [ptr::null(); _],
                tails: [Tail::EMPTY; _],
            },
            outer: OuterRegisters { states: States::ZERO, digests: States::ZERO },
            hash,
            kernels,
            all: (1 << kernels.wide.lanes) - 1,
            busy: 0,
            pads: [ptr::null(); _],
            payloads: [MaybeUninit::uninit(); _],
            waiting: 0,
            outer_payloads: [MaybeUninit::uninit(); _],
        }))
    }

    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "work is under 4 GiB")]
    fn fill(&mut self, work: &HashWork<'_>, payload: P) {
        let lane = self.busy.trailing_ones() as usize % MAX_LANES;
        self.busy |= 1 << lane;
        self.payloads[lane].write(payload);
        self.pads[lane] = work.pads.map_or(ptr::null(), ptr::from_ref);

        let inner = &mut self.inner;
        let (state, prefix) = work.origin();
        let tail = inner.tails[lane].fill(work.message, prefix);
        let tail_blocks = (tail.end - tail.start) / BLOCK;
        let blocks = work.message.len() / BLOCK + tail_blocks;
        inner.states.set(lane, state);
        inner.left[lane] = blocks as u32;
        inner.tail_blocks[lane] = tail_blocks as u32;
        inner.message_end[lane] = work.message.as_ptr().wrapping_add(blocks * BLOCK);
        inner.tail_end[lane] = lane * size_of::<Tail>() + tail.end;
    }

    /// The fastest kernel for `count` jobs.
    fn kernel_for(&self, count: usize) -> HashKernel {
        match self.kernels.narrow {
            Some((narrow, most)) if count <= most => narrow,
            _ => self.kernels.wide,
        }
    }

    /// # Safety
    /// At least two lanes are busy, and their messages and keys are live.
    #[inline(never)]
    unsafe fn run(&mut self, kernel: HashKernel, done: &mut impl FnMut(&P, &State)) {
        // SAFETY: the caller's promise.
        unsafe {
            let ended = (kernel.inner)(&mut self.inner, self.busy);
            self.release(ended, done);
        }
    }

    /// # Safety
    /// The busy lanes' messages and keys are live.
    unsafe fn drain(&mut self, done: &mut impl FnMut(&P, &State)) {
        match self.busy.count_ones() as usize {
            0 => self.run_outer(done),
            1 => {
                let (lane, inner) = (self.busy.trailing_zeros() as usize, &mut self.inner);
                let mut state = inner.states.get(lane);
                let (left, tail) = (inner.left[lane], inner.tail_blocks[lane]);
                for (from, to) in [(left, tail.min(left)), (tail.min(left), 0)] {
                    let (start, len) = (inner.block(lane, from), (from - to) as usize * BLOCK);
                    // SAFETY: what is left of the message's whole blocks, and then of its tail.
                    let blocks = unsafe { &*ptr::slice_from_raw_parts(start, len) };
                    self.hash.compress(&mut state, blocks);
                }
                inner.states.set(lane, &state);
                // SAFETY: the caller's promise.
                unsafe { self.release(self.busy, done) };
            }
            // SAFETY: the caller's promise.
            count => unsafe { self.run(self.kernel_for(count), done) },
        }
    }

    /// # Safety
    /// The `ended` lanes are busy, and their keys are live.
    #[inline]
    unsafe fn release(&mut self, ended: LaneSet, done: &mut impl FnMut(&P, &State)) {
        debug_assert_eq!(ended & !self.busy, 0);
        self.busy &= !ended;
        for lane in lanes_of(ended) {
            // SAFETY: the caller's promise.
            let Some(pads) = (unsafe { self.pads[lane].as_ref() }) else {
                // SAFETY: the lane was busy.
                let payload = unsafe { self.payloads[lane].assume_init_ref() };
                done(payload, &self.inner.states.get(lane));
                continue;
            };
            let next = self.waiting % MAX_LANES;
            self.outer.states.set(next, &pads.outer);
            for (to, from) in self.outer.digests.0.iter_mut().zip(&self.inner.states.0) {
                to[next] = from[lane];
            }
            self.outer_payloads[next] = self.payloads[lane];
            self.waiting += 1;
            if self.waiting == MAX_LANES {
                self.run_outer(done);
            }
        }
    }

    #[inline(never)]
    fn run_outer(&mut self, done: &mut impl FnMut(&P, &State)) {
        let (hash, count) = (self.hash, std::mem::take(&mut self.waiting));
        if count == 1 {
            let OuterRegisters { states, digests } = &mut self.outer;
            states.set(0, &outer_alone(hash, states.get(0), &digests.get(0)));
        } else {
            // SAFETY: it touches only the registers.
            unsafe { (self.kernel_for(count).outer)(&mut self.outer, count) };
        }
        for (lane, payload) in self.outer_payloads[..count].iter().enumerate() {
            // SAFETY: the lane was in use.
            done(unsafe { payload.assume_init_ref() }, &self.outer.states.get(lane));
        }
    }
}
