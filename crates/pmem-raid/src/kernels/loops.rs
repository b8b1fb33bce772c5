//! Every kernel, written once over the cache line of any instruction set.
//!
//! All kernels have one safety contract: each pointer but `ahead` is valid for `len` bytes, `len`
//! is a multiple of [`GRAIN`], what is streamed to is aligned to a line, and the processor has
//! `L`'s instructions.

#![expect(unsafe_op_in_unsafe_fn, reason = "the module has one contract, and nothing else")]

use super::{GRAIN, LINE, Parity, prefetch, prefetch_far};

/// 64 bytes in registers.
pub(super) trait Line: Copy {
    /// A constant of the field, made ready for [`times`](Self::times).
    type Factor: Copy;

    unsafe fn load(from: *const u8) -> Self;
    unsafe fn store(self, to: *mut u8);
    /// Stores past the cache, so that the next fence makes the line durable.
    unsafe fn stream(self, to: *mut u8);
    /// Hides where the value came from, so that the compiler cannot load it a second time.
    unsafe fn pin(self) -> Self;
    unsafe fn xor(self, other: Self) -> Self;
    unsafe fn double(self) -> Self;
    unsafe fn factor(constant: u8) -> Self::Factor;
    unsafe fn times(self, factor: Self::Factor) -> Self;
}

#[inline(always)]
unsafe fn stream<L: Line>(line: L, to: *mut u8) {
    line.stream(to);
    #[cfg(test)]
    crate::tests::power::streamed(to);
}

/// Loops over cache lines, two in each step, which halves the loop's overhead.
macro_rules! each_line {
    ($at:ident in $len:expr, $body:block) => {
        for pair in 0..$len / (2 * LINE) {
            let $at = pair * 2 * LINE;
            $body
            let $at = $at + LINE;
            $body
        }
    };
}

#[inline(always)]
pub(super) unsafe fn copy<L: Line>(from: *const u8, to: *mut u8, len: usize, ahead: *const u8) {
    each_line!(at in len, {
        prefetch_far(ahead.wrapping_add(at));
        L::load(from.add(at)).pin().store(to.add(at));
    });
}

/// Streams `from` to each target. Unlike other kernels, this takes any whole number of lines.
#[inline(always)]
pub(super) unsafe fn spread<L: Line>(
    from: *const u8,
    targets: &[*mut u8],
    len: usize,
    ahead: *const u8,
) {
    macro_rules! to_each {
        ($targets:expr) => {
            for line in 0..len / LINE {
                let at = line * LINE;
                prefetch(ahead.wrapping_add(at));
                let line = L::load(from.add(at)).pin();
                for to in $targets {
                    stream(line, to.add(at));
                }
            }
        };
    }
    match *targets {
        [only] => to_each!([only]),
        [first, second] => to_each!([first, second]),
        _ => to_each!(targets),
    }
}

/// Computes the parity of the rest of a row, and stores it in the log and in `job.kept`.
#[inline(always)]
pub(super) unsafe fn log_partial<L: Line, const Q: bool, const PAIR: bool>(
    job: &Parity,
    next: &Parity,
) {
    let Parity { len, old, parity: [p, q], log: [log_p, log_q], kept: [kept_p, kept_q], .. } = *job;
    let (factor, ahead) = (L::factor(job.old_weight), *next);
    each_line!(at in len, {
        prefetch_far(ahead.old.wrapping_add(at));
        let old = L::load(old.add(at));
        let mut partial = old;
        if !PAIR {
            prefetch_far(ahead.parity[0].wrapping_add(at));
            partial = partial.xor(L::load(p.add(at)));
        }
        stream(partial, log_p.add(at));
        partial.store(kept_p.add(at));
        if Q {
            let mut partial = old.times(factor);
            if !PAIR {
                prefetch_far(ahead.parity[1].wrapping_add(at));
                partial = partial.xor(L::load(q.add(at)));
            }
            stream(partial, log_q.add(at));
            partial.store(kept_q.add(at));
        }
    });
}

/// Writes new data and its parity from one load of each byte.
///
/// The kernel streams to one block at a time. These lines have just been read, and taking turns
/// between two such blocks measured 30% slower.
#[inline(always)]
pub(super) unsafe fn apply<L: Line, const Q: bool>(
    from: *const u8,
    job: &Parity,
    ahead: *const u8,
) {
    let Parity { len, data, parity: [p, q], kept: [kept_p, kept_q], .. } = *job;
    let factor = L::factor(job.weight);
    each_line!(at in len, {
        prefetch(ahead.wrapping_add(at));
        let new = L::load(from.add(at)).pin();
        stream(new, data.add(at));
        new.xor(L::load(kept_p.add(at))).store(kept_p.add(at));
        if Q {
            new.times(factor).xor(L::load(kept_q.add(at))).store(kept_q.add(at));
        }
    });
    each_line!(at in len, { stream(L::load(kept_p.add(at)), p.add(at)) });
    if Q {
        each_line!(at in len, { stream(L::load(kept_q.add(at)), q.add(at)) });
    }
}

/// Computes P, and Q by Horner's rule, over `N` lines at a time. There is at least one source.
#[inline(always)]
pub(super) unsafe fn syndromes<L: Line, const Q: bool, const N: usize>(
    sources: &[&[u8]],
    to_p: *mut u8,
    to_q: *mut u8,
    len: usize,
) {
    const { assert!(GRAIN.is_multiple_of(N * LINE)) };
    let Some((last, rest)) = sources.split_last() else { return };
    for step in 0..len / (N * LINE) {
        let at = step * N * LINE;
        let mut p = [L::load(last.as_ptr().add(at)); N];
        #[expect(clippy::needless_range_loop, reason = "adapters are not inlined across features")]
        for n in 1..N {
            p[n] = L::load(last.as_ptr().add(at + n * LINE));
        }
        let mut q = p;
        for source in rest.iter().rev() {
            let from = source.as_ptr().add(at);
            for n in 0..N {
                let line = L::load(from.add(n * LINE));
                p[n] = p[n].xor(line);
                if Q {
                    q[n] = q[n].double().xor(line);
                }
            }
        }
        for n in 0..N {
            p[n].store(to_p.add(at + n * LINE));
            if Q {
                q[n].store(to_q.add(at + n * LINE));
            }
        }
    }
}

#[inline(always)]
pub(super) unsafe fn add_multiple<L: Line>(to: *mut u8, from: *const u8, weight: u8, len: usize) {
    let factor = L::factor(weight);
    each_line!(at in len, {
        L::load(from.add(at)).times(factor).xor(L::load(to.add(at))).store(to.add(at));
    });
}

/// Defines `$table`, the kernels over `$line`, compiled with the features given.
macro_rules! kernels {
    ($table:ident, $name:literal, $line:ty, $width:literal $(, $features:literal)?) => {
        #[expect(unsafe_op_in_unsafe_fn, reason = "each passes its contract on as it is")]
        pub(super) static $table: Kernels = {
            use super::{Parity, loops};
            $(#[target_feature(enable = $features)])?
            unsafe fn copy(from: *const u8, to: *mut u8, len: usize, ahead: *const u8) {
                loops::copy::<$line>(from, to, len, ahead);
            }
            $(#[target_feature(enable = $features)])?
            unsafe fn spread(from: *const u8, to: &[*mut u8], len: usize, ahead: *const u8) {
                loops::spread::<$line>(from, to, len, ahead);
            }
            $(#[target_feature(enable = $features)])?
            unsafe fn log_partial(job: &Parity, next: &Parity) {
                match (job.has_q, job.old == job.data) {
                    (false, true) => loops::log_partial::<$line, false, false>(job, next),
                    (false, false) => loops::log_partial::<$line, false, true>(job, next),
                    (true, true) => loops::log_partial::<$line, true, false>(job, next),
                    (true, false) => loops::log_partial::<$line, true, true>(job, next),
                }
            }
            $(#[target_feature(enable = $features)])?
            unsafe fn apply(from: *const u8, job: &Parity, ahead: *const u8) {
                match job.has_q {
                    false => loops::apply::<$line, false>(from, job, ahead),
                    true => loops::apply::<$line, true>(from, job, ahead),
                }
            }
            $(#[target_feature(enable = $features)])?
            unsafe fn xor(sources: &[&[u8]], p: *mut u8, len: usize) {
                loops::syndromes::<$line, false, 4>(sources, p, p, len);
            }
            $(#[target_feature(enable = $features)])?
            unsafe fn pq(sources: &[&[u8]], p: *mut u8, q: *mut u8, len: usize) {
                loops::syndromes::<$line, true, $width>(sources, p, q, len);
            }
            $(#[target_feature(enable = $features)])?
            unsafe fn add_multiple(to: *mut u8, from: *const u8, weight: u8, len: usize) {
                loops::add_multiple::<$line>(to, from, weight, len);
            }
            Kernels { name: $name, copy, spread, log_partial, apply, xor, pq, add_multiple }
        };
    };
}
pub(super) use kernels;
