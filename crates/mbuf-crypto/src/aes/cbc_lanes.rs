//! Keeps the lanes of the CBC encryption kernel full.

use std::mem::MaybeUninit;
use std::ptr;

use super::{BLOCK, Block, CbcWork, Cipher, LAST_ROUND_KEY, MAX_ROUND_KEYS, RoundKeys};
use crate::in_out::Span;
use crate::kernels::{AesKernels, LaneSet, MAX_LANES, lanes_of};
use crate::secret::wipe;

/// What the kernel works on. Each array has the lanes side by side, so that
/// one load fetches the same thing for several of them.
#[repr(C, align(64))]
pub(crate) struct CbcRegisters {
    /// Round keys, copied from `key_of`, unless the kernel has one lane to a vector and can use
    /// those.
    pub(crate) keys: [[Block; MAX_LANES]; MAX_ROUND_KEYS],
    /// The IV, and then the last block of ciphertext.
    pub(crate) chain: [Block; MAX_LANES],
    pub(crate) key_of: [*const RoundKeys; MAX_LANES],
    /// Each buffer is `position` further on than this, which saves moving them all.
    pub(crate) input: [*const u8; MAX_LANES],
    pub(crate) output: [*mut u8; MAX_LANES],
    /// Blocks to go: at least one in a busy lane.
    pub(crate) left: [u32; MAX_LANES],
    /// What idle lanes read and write, so that the kernel need not tell them from the others.
    pub(crate) idle: [Block; Self::IDLE_BLOCKS],
    pub(crate) position: usize,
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
    #[inline(always)]
    pub(crate) unsafe fn start(&mut self, work: &CbcWork<'_>, payload: P, mut done: impl FnMut(P)) {
        let (Cipher::Native(keys, kernels), 1..) = (&work.key.0, work.span.len) else {
            // SAFETY: the caller's promise.
            unsafe { work.run_alone() };
            return done(payload);
        };
        let lanes = match self.for_size(keys.rounds) {
            Some(lanes) => lanes,
            unused => SameSize::create(unused, kernels, keys.rounds),
        };
        lanes.fill(keys, work, payload);
        if lanes.busy == lanes.all {
            // SAFETY: the caller's promise.
            unsafe { lanes.run(&mut done) };
        }
    }

    /// The lanes are chosen by a branch, so that no address has to wait for the key to load.
    #[inline(always)]
    fn for_size(&mut self, rounds: usize) -> &mut Option<SameSize<P>> {
        let [short, longer @ ..] = &mut self.0;
        if rounds == 10 {
            return short;
        }
        std::hint::cold_path();
        &mut longer[usize::from(rounds == 14)]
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
    copies_keys: bool,
    /// The payloads, which are initialised in busy lanes.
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
                key_of: [ptr::null(); MAX_LANES],
                position: 0,
                rounds,
            },
            kernels,
            all: (1 << kernels.lanes) - 1,
            busy: 0,
            copies_keys: kernels.copies_keys,
            payloads: [MaybeUninit::uninit(); MAX_LANES],
        })
    }

    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "work is under 4 GiB")]
    fn fill(&mut self, keys: &RoundKeys, work: &CbcWork<'_>, payload: P) {
        let lane = self.busy.trailing_ones() as usize % MAX_LANES;
        let registers = &mut self.registers;
        self.busy |= 1 << lane;
        self.payloads[lane].write(payload);
        registers.chain[lane] = *work.iv;
        registers.input[lane] = work.span.input.wrapping_sub(registers.position);
        registers.output[lane] = work.span.output.wrapping_sub(registers.position);
        registers.left[lane] = (work.span.len / BLOCK) as u32;
        let previous = std::mem::replace(&mut registers.key_of[lane], keys);
        // A disk's sectors all have one key, which is copied once.
        if self.copies_keys && !ptr::eq(previous, keys) {
            let mut copy = |round: usize| registers.keys[round][lane] = keys.encrypt.0[round];
            // Loops of a fixed length unroll.
            (0..10).for_each(&mut copy);
            copy(LAST_ROUND_KEY);
            if keys.rounds > 10 {
                (10..LAST_ROUND_KEY).for_each(copy);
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
            let CbcRegisters { chain, key_of, input, output, left, position, .. } = &self.registers;
            let rest = Span {
                input: input[lane].wrapping_add(*position),
                output: output[lane].wrapping_add(*position),
                len: left[lane] as usize * BLOCK,
            };
            // SAFETY: the caller's promise.
            unsafe { (self.kernels.encrypt_cbc)(&*key_of[lane], &chain[lane], &rest) };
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
