//! Finding the parts of a disk that are worth moving, for both ends of a transfer.

use std::ops::Range;

use bdev::Extent;

/// Runs start and end on multiples of the largest block size, or at the ends of what is searched.
const BLOCK: usize = 4096;

/// Fewer zeros than this between data are moved with it, since each run costs a request.
const SHORTEST_HOLE: usize = 16 << 10;

/// The most extents that one search asks for, so that its caller soon hears of a cancellation.
const MAX_EXTENTS: usize = 1 << 14;

/// Bytes of a disk that have a place in a buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    /// Where the bytes lie on the disk.
    pub offset: u64,
    /// Where the bytes lie in the buffer.
    pub place: Range<usize>,
}

impl Run {
    /// Where the bytes end on the disk.
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.place.len() as u64)
    }

    /// The parts of the run that are not zeros in `buffer`.
    pub fn without_zeros(&self, buffer: &[u8]) -> Vec<Self> {
        static ZEROS: [u8; BLOCK] = [0; BLOCK];
        let mut runs: Vec<Self> = Vec::new();
        for start in self.place.clone().step_by(BLOCK) {
            let end = self.place.end.min(start + BLOCK);
            if buffer[start..end] == ZEROS[..end - start] {
                continue;
            }
            match runs.last_mut() {
                Some(last) if start - last.place.end < SHORTEST_HOLE => last.place.end = end,
                _ => {
                    let offset = self.offset + (start - self.place.start) as u64;
                    runs.push(Self { offset, place: start..end });
                }
            }
        }
        runs
    }
}

/// Finds the first allocated bytes `within` a disk, as at most `most` runs that lie one after
/// another in a buffer of `room` bytes. Also returns the offset at which to go on.
pub fn gather<E>(
    within: Range<u64>,
    room: usize,
    most: usize,
    mut extent_at: impl FnMut(u64) -> Result<Extent, E>,
) -> Result<(Vec<Run>, u64), E> {
    let (mut runs, mut at, mut used) = (Vec::<Run>::new(), within.start, 0);
    let (block, room) = (BLOCK as u64, room - room % BLOCK);
    for _ in 0..MAX_EXTENTS {
        if at >= within.end || used == room {
            break;
        }
        // A block may hold several extents, and is a hole only if all of them are.
        let (mut extent, mut end) = (Extent::hole(0), at);
        while !extent.is_allocated() && end < within.end && end - at < block {
            extent = extent_at(end)?;
            end = end.saturating_add(extent.size().max(1)).min(within.end);
        }
        if !extent.is_allocated() {
            at = if end == within.end { end } else { end - (end - at) % block };
            continue;
        }
        let len = (end - at).next_multiple_of(block).min(within.end - at);
        let len = usize::try_from(len).unwrap_or(usize::MAX).min(room - used);
        let is_full = runs.len() == most;
        match runs.last_mut() {
            Some(last) if last.end() == at => last.place.end += len,
            _ if is_full => break,
            _ => runs.push(Run { offset: at, place: used..used + len }),
        }
        (at, used) = (at + len as u64, used + len);
    }
    Ok((runs, at))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zeros_are_left_out_at_the_ends_and_where_there_are_many() {
        let mut buffer = vec![0; 13 * BLOCK + 512];
        for at in [0, 2 * BLOCK, 7 * BLOCK - 1, 11 * BLOCK, 13 * BLOCK + 511] {
            buffer[at] = 1;
        }
        let run = Run { offset: 1 << 20, place: BLOCK..buffer.len() };
        let expected = [
            Run { offset: (1 << 20) + 4096, place: 2 * BLOCK..7 * BLOCK },
            Run { offset: (1 << 20) + 10 * 4096, place: 11 * BLOCK..buffer.len() },
        ];
        assert_eq!(run.without_zeros(&buffer), expected);
        assert_eq!(run.without_zeros(&vec![0; buffer.len()]), []);
    }

    #[test]
    fn gathering_finds_just_the_blocks_that_have_an_allocated_sector() {
        // A hash scatters the allocated sectors, in threes.
        let is_allocated =
            |sector: u64| (sector / 3).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 61 == 1;
        let extent_at = |at: u64| {
            let kind = is_allocated(at / 512);
            let len = 512 * (at / 512..).take_while(|&it| is_allocated(it) == kind).count() as u64;
            Ok::<_, ()>(if kind { Extent::allocated(len) } else { Extent::hole(len) })
        };
        for (sectors, room, most) in [(1003, BLOCK, 9), (1003, 5 * BLOCK + 1, 9), (997, 1 << 20, 2)]
        {
            let (mut at, mut found) = (0, Vec::new());
            while at < sectors * 512 {
                let (runs, next) = gather(at..sectors * 512, room, most, extent_at).unwrap();
                assert!(next > at && runs.len() <= most);
                assert!(runs.iter().all(|run| run.place.end <= room));
                assert!(runs.is_sorted_by(|a, b| a.place.end == b.place.start));
                found.extend(runs.iter().flat_map(|run| run.offset / 512..run.end() / 512));
                at = next;
            }
            let is_wanted = |it: &u64| (it / 8 * 8..sectors.min(it / 8 * 8 + 8)).any(is_allocated);
            assert_eq!(found, Vec::from_iter((0..sectors).filter(is_wanted)));
        }
    }
}
