//! The runs of the simulation, and the proof that it notices a missing flush or checksum.

use std::thread;

use bdev::{IoError, Op, Request};
use conformance::User;
use lvol::Provisioning;

use super::base::Base;
use super::model::Model;
use super::{CLUSTER, FILLER, SIZE, SMALL_POOL, START, Simulation, stamps};
use crate::{BLOCK, MIB, number, read, run, versions, write_superblocks};

const LARGE_POOL: u64 = 256 * MIB;

/// Runs two simulations at a time, and adds up what they return.
fn for_seeds(count: u64, simulate: impl Fn(u64) -> Result<usize, String> + Sync) -> usize {
    let run = |seed| simulate(seed).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    thread::scope(|scope| {
        let halves =
            [0, 1].map(|it| scope.spawn(move || (it..count).step_by(2).map(run).sum::<usize>()));
        halves.into_iter().map(|half| half.join().unwrap()).sum()
    })
}

#[test]
fn ten_thousand_power_failures_lose_nothing_flushed_and_show_nothing_foreign() {
    let points = for_seeds(10, |seed| {
        let is_small = seed % 5 >= 3;
        let mut simulation = Simulation::new(seed, if is_small { SMALL_POOL } else { LARGE_POOL });
        simulation.run(1001, true)?;
        // A small pool goes on until it has been full, for a write and for a change.
        while is_small
            && (simulation.refusals == 0 || simulation.work.errors == [(IoError::NoSpace, 0)])
        {
            assert!(simulation.run(simulation.points + 100, true)? < 20_000, "it was never full");
        }
        Ok(simulation.points)
    });
    assert!(points > 10_000);
}

impl Simulation {
    /// A pool of version 1, with a volume, its snapshot and a clone. That format is this one with
    /// only whole clusters, no log and no flags.
    fn of_version_1(seed: u64, size: u64) -> Result<Self, String> {
        let mut this = Self::new(seed, size);
        let mut write = |volume: &lvol::Volume, stamp: u32| {
            let mut user = User::new(volume, true);
            for cluster in (0..4).filter(|_| this.rng.bool()) {
                user.write(
                    START + cluster * CLUSTER,
                    &(1 << 20 | stamp).to_le_bytes().repeat(4096),
                )
                .unwrap();
            }
        };
        let volume = this.pool.create("a", SIZE, Provisioning::Thin).unwrap();
        write(&volume, 1);
        this.pool.snapshot(&[("a", "s")]).unwrap();
        write(&volume, 2);
        write(&this.pool.create_clone("s", "b", Provisioning::Thin).unwrap(), 3);
        for volume in this.pool.volumes().into_iter().filter(|it| it.name() != FILLER) {
            let name = volume.name();
            this.work.models.insert(name.clone(), Model::holding(&stamps(&volume), name == "s", 0));
        }
        this.pool.flush().unwrap();

        this.disk = this.disk.cut(this.disk.now(), seed);
        let newest = [0, 64 << 10].map(|at| read(&this.disk, at, BLOCK)).into_iter();
        let mut page = newest.max_by_key(|page| number(page, 48, 8)).unwrap();
        page[8] = 1;
        page[136..512].fill(0);
        write_superblocks(&this.disk, &mut page);
        run(&this.disk, Op::Flush, 0);
        this.judged = this.disk.now();
        this.restart()?;
        Ok(this)
    }
}

#[test]
fn ten_thousand_power_failures_around_a_conversion_lose_nothing() {
    let points = for_seeds(40, |seed| {
        let size = if seed % 4 == 3 { SMALL_POOL } else { LARGE_POOL };
        let mut simulation = Simulation::of_version_1(seed, size)?;
        simulation.density = 24;
        simulation.run(251, false)?;
        assert!(versions(&simulation.disk).contains(&2));
        Ok(simulation.points)
    });
    assert!(points > 10_000);
}

#[test]
fn without_any_one_of_the_flushes_the_simulation_fails() {
    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Flush {
        AfterPages,
        AfterSuperblock,
        AfterRecord,
        OfVolume,
    }
    for taken_out in
        [Flush::AfterPages, Flush::AfterSuperblock, Flush::AfterRecord, Flush::OfVolume]
    {
        let (mut simulation, mut next) = (Simulation::new(1, LARGE_POOL), Flush::AfterPages);
        simulation.density = 2;
        // The commit thread's last write tells which flush follows.
        simulation.disk.ignore_flushes(move |request: &Request| {
            if thread::current().name() != Some("pool") {
                return request.op() == Op::Flush && taken_out == Flush::OfVolume;
            } else if request.op() == Op::Write {
                next = match request.data().read::<[u8; 8]>(0).as_ref() {
                    Ok(b"VHT-POOL") => Flush::AfterSuperblock,
                    Ok(b"VHT-PLOG") => Flush::AfterRecord,
                    _ => Flush::AfterPages,
                };
            }
            request.op() == Op::Flush && next == taken_out
        });
        assert!(
            simulation.run(50_000, false).is_err(),
            "the flush {taken_out:?} made no difference"
        );
    }
}

/// Gives each entry of the log the checksum of whatever its place holds, which is as good as none.
fn forge_data_checksums(disk: &Base) {
    let (superblock, mut user) = (read(disk, 0, 512), User::new(disk, true));
    for at in (number(&superblock, 416, 8)..number(&superblock, 424, 8)).step_by(4096) {
        let mut page = user.read(at, 4096).unwrap();
        page[24..28].fill(0);
        if page[..8] != *b"VHT-PLOG" && at % (2 * BLOCK) == BLOCK {
            return;
        }
        let count = usize::try_from(number(&page, 20, 4)).unwrap();
        for entry in page[32..].chunks_exact_mut(40).take(count) {
            let (len, place) = (number(entry, 16, 3), number(entry, 24, 8));
            if len > 0 && place > 0 {
                let data = user.read(place * BLOCK, (len * BLOCK).try_into().unwrap()).unwrap();
                entry[32..36].copy_from_slice(&crc32fast::hash(&data).to_le_bytes());
            }
        }
        let crc = crc32fast::hash(&page[..4032]);
        page[24..28].copy_from_slice(&crc.to_le_bytes());
        user.write(at, &page).unwrap();
    }
}

#[test]
fn without_the_checksums_of_the_data_the_simulation_fails() {
    let mut simulation = Simulation::new(1, LARGE_POOL);
    (simulation.tamper, simulation.density) = (forge_data_checksums, 2);
    assert!(simulation.run(50_000, false).is_err());
}
