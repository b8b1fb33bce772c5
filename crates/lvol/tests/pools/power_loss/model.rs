//! What each sector of a volume may hold, now and after a power failure.

use std::ops::Range;

/// The write that a sector comes from, or 0 for zeros. No two writes have the same.
pub(super) type Stamp = u32;
type Sectors = Vec<Vec<Stamp>>;

#[derive(Clone, Debug)]
pub(super) struct Model {
    pub(super) is_snapshot: bool,
    /// Only relatives can be reverted to.
    pub(super) family: u32,
    /// How many of the sectors lie within the volume.
    pub(super) len: usize,
    now: Sectors,
    after_loss: Sectors,
    /// What `after_loss` becomes when the flush in flight completes.
    after_flush: Option<Sectors>,
}

impl Model {
    /// A volume whose sectors are known, and durable.
    pub(super) fn holding(stamps: &[Stamp], is_snapshot: bool, family: u32) -> Self {
        let mut now: Sectors = stamps.iter().map(|&stamp| vec![stamp]).collect();
        now.resize(super::SECTORS, vec![0]);
        Self {
            is_snapshot,
            family,
            len: stamps.len(),
            after_loss: now.clone(),
            now,
            after_flush: None,
        }
    }

    pub(super) fn change_began(&mut self, sectors: Range<usize>, stamp: Stamp) {
        for sets in [&mut self.now, &mut self.after_loss].into_iter().chain(&mut self.after_flush) {
            let lacking = sets[sectors.clone()].iter_mut().filter(|set| !set.contains(&stamp));
            lacking.for_each(|set| set.push(stamp));
        }
    }

    /// Not for a discard, which may have left what was there.
    pub(super) fn change_ended(&mut self, sectors: Range<usize>, stamp: Stamp, is_durable: bool) {
        self.now[sectors.clone()].fill(vec![stamp]);
        if is_durable {
            for sets in [&mut self.after_loss].into_iter().chain(&mut self.after_flush) {
                sets[sectors.clone()].fill(vec![stamp]);
            }
        }
    }

    pub(super) fn flush_began(&mut self) {
        self.after_flush = Some(self.now.clone());
    }

    pub(super) fn flush_ended(&mut self) {
        self.after_loss = self.after_flush.take().unwrap();
    }

    pub(super) fn flush_failed(&mut self) {
        self.after_flush = None;
    }

    /// The volume may have gone back to anything since the last flush that succeeded.
    pub(super) fn writes_lost(&mut self) {
        self.now.clone_from(&self.after_loss);
    }

    pub(super) fn is_flushing(&self) -> bool {
        self.after_flush.is_some()
    }

    /// Checks what a read from sector `first` on has found.
    pub(super) fn allows_now(&self, first: usize, stamps: &[Stamp]) -> Result<(), String> {
        allows(&self.now, first, stamps)
    }

    pub(super) fn allows_after_loss(&self, first: usize, stamps: &[Stamp]) -> Result<(), String> {
        allows(&self.after_loss, first, stamps)
    }
}

fn allows(sets: &Sectors, first: usize, stamps: &[Stamp]) -> Result<(), String> {
    match (first..).zip(stamps).find(|(sector, stamp)| !sets[*sector].contains(stamp)) {
        Some((sector, stamp)) => {
            Err(format!("sector {sector} has {stamp}, not {:?}", sets[sector]))
        }
        None => Ok(()),
    }
}
