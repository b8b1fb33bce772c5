//! The test suite that every [`Bdev`] must pass, this project's and an embedder's alike.
//!
//! Add this crate to your `dev-dependencies`, and call [`check`] in a test. It overwrites the
//! device, and panics at the first thing that is wrong.
//!
//! | The suite checks that | How |
//! |---|---|
//! | Bad requests are refused | Unaligned, out of range, or changes to a read-only device |
//! | Data is kept | 600 seeded requests of every kind, 48 at a time, against a model |
//! | Any list of buffers works | Up to 1,500 pieces at odd addresses, with guard bytes between them |
//! | No wake-up is lost | A channel is polled only after a submission or a wake-up |
//! | A channel can be dropped | With writes in flight |
//! | Channels share the data | Three threads write neighbouring blocks |
//!
//! The checks of a single channel run twice: on an executor with io_uring, and on one without.
//! For tests of your own, a [`User`] drives one channel. To test durability, stack your layer on a
//! [`PowerLoss`] disk, and to test errors, on a [`bdev::Faulty`].
//!
//! ```
//! use bdev::{BlockSize, Ram};
//! use conformance::{Keeps, User};
//!
//! let device = Ram::new(8 << 20, BlockSize::B512)?;
//! conformance::check(&device, Keeps::Data);
//!
//! let mut user = User::new(&device, true);
//! user.write(512, &[7; 512])?;
//! assert_eq!(user.read(512, 512)?, [7; 512]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod model;
mod power_loss;
mod user;

use std::thread;

use bdev::{Bdev, IoError, Op};

pub use power_loss::PowerLoss;
pub use user::User;

/// What a device does with data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keeps {
    /// Reads return what was written.
    Data,
    /// Writes are thrown away, as by a null device, so what reads return is not checked.
    Nothing,
}

/// Panics unless `device` behaves as a bdev must. A writable device needs at least 8 MiB, and is
/// overwritten.
pub fn check(device: &dyn Bdev, keeps: Keeps) {
    for io_uring in [true, false] {
        let mut user = User::new(device, io_uring);
        bad_requests_are_refused(&mut user, device);
        if device.info().read_only() {
            changes_are_refused(&mut user, device);
        } else {
            model::random_requests(&mut user, device.info(), keeps, io_uring.into());
            a_channel_may_be_dropped_with_requests_in_flight(user);
        }
    }
    if keeps == Keeps::Data && !device.info().read_only() {
        channels_on_other_threads_share_the_data(device);
    }
}

fn bad_requests_are_refused(user: &mut User, device: &dyn Bdev) {
    let (size, block) = (device.info().size(), u64::from(device.info().block_size().bytes()));
    let cases = [
        (size - block, block, Ok(())),
        (size, 0, Ok(())),
        (size, block, Err(IoError::OutOfRange)),
        (size - block, 2 * block, Err(IoError::OutOfRange)),
        (0_u64.wrapping_sub(block), 2 * block, Err(IoError::OutOfRange)),
        (block / 2, block, Err(IoError::Unaligned)),
        (0, block + 1, Err(IoError::Unaligned)),
    ];
    for (offset, len, expected) in cases {
        let ops = [Op::Read, Op::Write, Op::Discard { len }, Op::WriteZeroes { len, unmap: true }];
        for &op in &ops[..if device.info().read_only() { 1 } else { ops.len() }] {
            let data = vec![0; usize::try_from(len).unwrap()];
            assert_eq!(
                user.run(op, offset, &data).map(drop),
                expected,
                "{op:?} of {len} at {offset}"
            );
        }
    }
    assert_eq!(user.run(Op::Flush, u64::MAX, &[]).map(drop), Ok(()));
}

fn changes_are_refused(user: &mut User, device: &dyn Bdev) {
    let before = user.read(0, 4096).unwrap();
    let len = device.info().size();
    for op in [Op::Write, Op::Discard { len }, Op::WriteZeroes { len, unmap: false }] {
        assert_eq!(user.run(op, 0, &[0xee; 4096]), Err(IoError::ReadOnly));
    }
    assert_eq!(user.read(0, 4096), Ok(before));
}

fn a_channel_may_be_dropped_with_requests_in_flight(mut user: User) {
    for block in 0..8 {
        user.submit(User::request(Op::Write, block << 16, &[1; 1 << 16]));
    }
}

fn channels_on_other_threads_share_the_data(device: &dyn Bdev) {
    const THREADS: u8 = 3;
    let block = device.info().block_size().bytes() as usize;
    thread::scope(|scope| {
        for thread in 0..THREADS {
            scope.spawn(move || {
                let mut user = User::new(device, true);
                // Neighbouring blocks, so that the threads share pages.
                for index in (usize::from(thread)..300).step_by(THREADS.into()) {
                    user.write((index * block) as u64, &vec![thread; block]).unwrap();
                }
            });
        }
    });
    let expected: Vec<_> =
        (0..THREADS).cycle().take(300).flat_map(|byte| vec![byte; block]).collect();
    assert!(User::new(device, true).read(0, 300 * block) == Ok(expected), "a write was lost");
}
