//! Keeps the lanes of the CBC encryption kernel full.

use std::mem::MaybeUninit;
use std::ptr;

use super::{BLOCK, Block, CbcWork, Cipher, MAX_ROUND_KEYS, RoundKeys};
use crate::in_out::Span;
use crate::kernels::{AesKernels, LaneSet, MAX_LANES, lanes_of};
use crate::secret::wipe;

/// What the kernel works on. Each array has the lanes side by side, so that
/// one load fetches the same thing for several of them.
#[repr(C, align(64))]
pub(crate) struct CbcRegisters {
    pub(crate) keys: [[Block; MAX_LANES]; MAX_ROUND_KEYS],
    /// The IV, and then the last block of ciphertext.
    pub(crate) chain: [Block; MAX_LANES],
    pub(crate) input: [*const u8; MAX_LANES],
    pub(crate) output: [*mut u8; MAX_LANES],
    /// Blocks to go: at least one in a busy lane.
    pub(crate) left: [u32; MAX_LANES],
    /// What idle lanes read and write, so that the kernel need not tell them from the others.
    pub(crate) idle: [Block; Self::IDLE_BLOCKS],
    pub(crate) rounds: usize,
}

impl CbcRegisters {
    pub(crate) const IDLE_BLOCKS: usize = 32;
}

/// Lanes for each size of key, since lanes in step must have as many rounds.
/// A job carries a `P`, which is handed to `done` when it ends.
pub struct CbcLanes<P>([Option<SameSize<P>>; 3]);

impl<P> Default for CbcLanes<P> {
    #[inline]
    fn default() -> Self {
        Self([None, None, None])
    }
}

impl<P: Copy> CbcLanes<P> {
    /// Gives `work` a lane. If that was the last, runs until one is free.
    ///
    /// # Safety
    /// The spans of this and all unfinished work are live, and so is every key that these
    /// lanes have ever been given.
    #[inline]
    pub(crate) unsafe fn start(&mut self, work: &CbcWork<'_>, payload: P, mut done: impl FnMut(P)) {
        let (Cipher::Native(keys, kernels), 1..) = (&work.key.0, work.span.len) else {
            // SAFETY: the caller's promise.
            unsafe { work.run_alone() };
            return done(payload);
        };
        let lanes = match &mut self.0[(keys.rounds - 10) / 2] {
            Some(lanes) => lanes,
            unused => SameSize::create(unused, kernels, keys.rounds),
        };
        lanes.fill(keys, work, payload);
        if lanes.busy == lanes.all {
            // SAFETY: the caller's promise.
            unsafe { lanes.run(&mut done) };
        }
    }

    /// Runs lanes that are not full, until some job ends. Returns false if there was none.
    ///
    /// # Safety
    /// As for `start`.
    pub(crate) unsafe fn advance(&mut self, mut done: impl FnMut(P)) -> bool {
        let mut any = false;
        for lanes in self.0.iter_mut().flatten().filter(|lanes| lanes.busy != 0) {
            any = true;
            // SAFETY: the caller's promise.
            unsafe { lanes.drain(&mut done) };
        }
        any
    }
}

struct SameSize<P> {
    registers: CbcRegisters,
    kernels: &'static AesKernels,
    all: LaneSet,
    busy: LaneSet,
    /// Whose round keys each lane holds. A disk's sectors all have one key, which is copied once.
    keys: [*const RoundKeys; MAX_LANES],
    /// Set in busy lanes.
    payloads: [MaybeUninit<P>; MAX_LANES],
}

impl<P: Copy> SameSize<P> {
    #[cold]
    fn create<'a>(
        place: &'a mut Option<Self>,
        kernels: &'static AesKernels,
        rounds: usize,
    ) -> &'a mut Self {
        place.insert(Self {
            registers: CbcRegisters {
                keys: [[[0; BLOCK]; MAX_LANES]; MAX_ROUND_KEYS],
                chain: [[0; BLOCK]; MAX_LANES],
                input: [ptr::null(); MAX_LANES],
                output: [ptr::null_mut(); MAX_LANES],
                left: [0; MAX_LANES],
                idle: [[0; BLOCK]; CbcRegisters::IDLE_BLOCKS],
                rounds,
            },
            kernels,
            all: (1 << kernels.lanes) - 1,
            busy: 0,
            keys: [ptr::null(); MAX_LANES],
            payloads: [MaybeUninit::uninit(); MAX_LANES],
        })
    }

    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "work is under 4 GiB")]
    fn fill(&mut self, keys: &RoundKeys, work: &CbcWork<'_>, payload: P) {
        let lane = self.busy.trailing_ones() as usize % MAX_LANES;
        let registers = &mut self.registers;
        self.busy |= 1 << lane;
        self.payloads[lane].write(payload);
        registers.chain[lane] = work.iv;
        registers.input[lane] = work.span.input;
        registers.output[lane] = work.span.output;
        registers.left[lane] = (work.span.len / BLOCK) as u32;
        if !ptr::eq(self.keys[lane], keys) {
            self.keys[lane] = keys;
            let mut copy = |round: usize| registers.keys[round][lane] = keys.encrypt.0[round];
            // Loops of a fixed length unroll.
            (0..=10).for_each(&mut copy);
            if keys.rounds > 10 {
                (11..MAX_ROUND_KEYS).for_each(copy);
            }
        }
    }

    /// # Safety
    /// Some lane is busy, and the spans of all that are, are live.
    #[inline]
    unsafe fn run(&mut self, done: &mut impl FnMut(P)) {
        // SAFETY: the caller's promise.
        let ended = unsafe { (self.kernels.encrypt_lanes)(&mut self.registers, self.busy) };
        self.release(ended, done);
    }

    /// # Safety
    /// As for `run`, and the busy lanes' keys are live.
    unsafe fn drain(&mut self, done: &mut impl FnMut(P)) {
        let busy = self.busy;
        if busy.is_power_of_two() {
            let lane = busy.trailing_zeros() as usize;
            let CbcRegisters { chain, input, output, left, .. } = &self.registers;
            let len = left[lane] as usize * BLOCK;
            let rest = Span { input: input[lane], output: output[lane], len };
            // SAFETY: the caller's promise.
            unsafe { (self.kernels.encrypt_cbc)(&*self.keys[lane], &chain[lane], &rest) };
            self.release(busy, done);
        }
        while self.busy == busy {
            // SAFETY: the caller's promise.
            unsafe { self.run(done) };
        }
    }

    #[inline]
    fn release(&mut self, ended: LaneSet, done: &mut impl FnMut(P)) {
        debug_assert_eq!(ended & !self.busy, 0);
        self.busy &= !ended;
        for lane in lanes_of(ended) {
            // SAFETY: the lane was busy.
            done(unsafe { self.payloads[lane].assume_init() });
        }
    }
}

impl Drop for CbcRegisters {
    fn drop(&mut self) {
        wipe(self.keys.as_flattened_mut(), [0; BLOCK]);
        wipe(&mut self.chain, [0; BLOCK]);
        wipe(&mut self.idle, [0; BLOCK]);
    }
}
