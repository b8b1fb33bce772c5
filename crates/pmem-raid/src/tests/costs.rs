//! How many requests the members get for a load.

use std::sync::Arc;
use std::time::Instant;

use bdev::{Bdev, Op, Request};
use fastrand::Rng;
use guest_mem::Scatter;
use parking_lot::Mutex;

use super::TIME;
use super::fixture::*;
use super::stepped::{SteppedArray, pass, turn_until};
use crate::format::record::Record;
use crate::manager::narrow::PERIOD;
use crate::{ArrayOptions, Level};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Counts {
    reads: usize,
    /// The flushes and the durable writes.
    syncs: usize,
}

struct Counted {
    disks: Disks,
    stepped: SteppedArray,
    counts: Arc<Mutex<Counts>>,
}

impl Counted {
    /// An array that has had its first write, which also writes superblocks.
    fn new(options: &ArrayOptions, members: usize, size: usize) -> Self {
        let (disks, counts) = (Disks::block(members, size), Arc::<Mutex<Counts>>::default());
        let chosen = (0..members).map(|n| disks.member(n)).collect();
        let stepped = SteppedArray::open(options, chosen).unwrap();
        for disk in &disks.0 {
            let counts = counts.clone();
            disk.fail_if(move |request| {
                let mut counts = counts.lock();
                counts.reads += usize::from(request.op() == Op::Read);
                counts.syncs += usize::from(request.op() == Op::Flush || request.is_fua());
                false
            });
        }
        let mut this = Self { disks, stepped, counts };
        this.write(4096, [this.stepped.array.info().size() - 4096]);
        this
    }

    /// Submits writes of `len` bytes together, and returns what the members got for them.
    fn write(&mut self, len: usize, offsets: impl IntoIterator<Item = u64>) -> Counts {
        *self.counts.lock() = Counts::default();
        let (mut channel, data) = (self.stepped.channel(32), Scatter::allocate(len).unwrap());
        let (mut count, mut done) = (0, Vec::new());
        for offset in offsets {
            let mut request = Request::new();
            request.data_mut().assign(&data, 0..len).unwrap();
            request.prepare(Op::Write, offset);
            channel.submit(request);
            count += 1;
        }
        turn_until(&mut self.stepped.executor, || {
            channel.poll(&mut done);
            (done.len() == count).then_some(())
        });
        assert!(done.iter().all(|request| request.result().is_ok()));
        *self.counts.lock()
    }

    fn scatter(&mut self, rng: &mut Rng) -> Counts {
        let blocks = self.stepped.array.info().size() / 4096;
        self.write(4096, (0..32).map(|_| rng.u64(..blocks) * 4096))
    }

    /// The bytes that the first member's log would have recovery compare.
    fn intended(&self) -> usize {
        let geometry = &self.stepped.array.shared.geometry;
        let headers = self.disks.0[0].read(geometry.header(0, 0), 2 * geometry.lanes * 4096);
        let records = headers.chunks(4096).filter_map(|it| Record::decode(it, geometry, 0));
        records.flat_map(|(_, entries)| entries).map(|entry| entry.len()).sum()
    }
}

#[test]
fn whole_stripes_are_written_without_a_read() {
    for (level, members, units) in
        [(Level::Raid5, 3, 2), (Level::Raid5, 12, 11), (Level::Raid6, 5, 3)]
    {
        for stripe in [4096, 64 << 10, 512 << 10] {
            let mut array = Counted::new(&options(level).stripe(stripe), members, 32 * MIB);
            let len = units * stripe.max(128 << 10);
            let counts = array.write(len as usize, [0, len]);
            assert_eq!(counts.reads, 0, "{level} of {members} in stripes of {stripe}");
        }
    }
}

#[test]
fn a_batch_of_writes_to_a_parity_array_takes_one_flush_of_each_member() {
    for (level, members) in [(Level::Raid5, 3), (Level::Raid6, 4)] {
        let mut array = Counted::new(&options(level), members, 32 * MIB);
        for batch in 0..10 {
            let counts = array.write(4096, (0..32).map(|n| (batch * 32 + n) * 5 * 16384));
            assert_eq!(counts, Counts { reads: 32, syncs: members }, "{level}");
        }
    }
}

#[test]
fn scattered_writes_to_mirrors_come_to_take_no_flush_and_a_pause_empties_the_log() {
    TIME.set(Some(Instant::now()));
    let (mut array, mut rng) =
        (Counted::new(&options(Level::Raid1), 2, 512 * MIB), Rng::with_seed(1));
    (0..5).for_each(|_| _ = array.scatter(&mut rng));
    (0..3).for_each(|_| assert_eq!(array.scatter(&mut rng), Counts::default()));
    assert!(array.intended() > 400 * MIB);

    // Three batches at once need three logs, of which the others take the first one's extents.
    let three = |array: &mut Counted, at| array.write(3 * 64 * 4096, [at]).syncs;
    assert_eq!([0, 300 << 20].map(|at| three(&mut array, at)), [4, 0]);

    let manager = array.stepped.array.shared.state().manager.clone();
    array.stepped.executor.turn();
    pass(PERIOD, &manager);
    (0..100).for_each(|_| _ = array.stepped.executor.turn());
    assert_eq!(array.intended(), 0);
    array.write(4096, [0]);
    assert_eq!(array.intended(), MIB);
}

#[test]
fn a_mirror_that_returns_is_not_given_again_what_it_had_flushed() {
    let disks = Disks::block(2, 8 * MIB);
    let (array, mut data) = disks.filled(&options(Level::Raid1), 2);
    array.session().unwrap().persist().unwrap();
    array.fail("0").unwrap();
    change(&array, &mut data, 0, 8192);
    array.add(disks.member(0), false).unwrap();
    assert_eq!((await_rest(&array).rebuilt, scrub(&array, false)), (8192, 0));
}
