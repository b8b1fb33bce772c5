//! What a driver has set on its LUNs, in the one word that the in-flight log keeps for a device.
//!
//! The layout is specified in `docs/formats.md`. LUNs share its bits by their address, so what is
//! restored may be less than what was set, and is then the safe choice: no write cache, and a unit
//! attention that says that the other settings are gone.

use super::LunAddress;
use super::command::{Flag, State};

const CLASSES: u32 = 20;

/// Where each flag's bits start, one for each class.
const FIELDS: [(Flag, u32); 3] =
    [(Flag::CacheOn, 0), (Flag::CacheOff, CLASSES), (Flag::Protected, 2 * CLASSES)];

/// Some LUN had a setting or a unit attention that is not restored for certain.
const LOSSY: u64 = 1 << 62;
const KNOWN: u64 = 1 << 63;

/// The first LUNs of the first targets, which are the likely ones, differ.
fn class(address: LunAddress) -> u32 {
    (7 * u32::from(address.target()) + u32::from(address.lun())) % CLASSES
}

#[derive(Clone, Copy, Debug)]
pub(super) struct SavedState(pub(super) u64);

impl SavedState {
    /// The state assumed of a driver that has run elsewhere and left no log.
    pub(super) const WORST: Self = Self(KNOWN | LOSSY | ((1 << CLASSES) - 1) << CLASSES);

    pub(super) fn of(luns: impl Iterator<Item = (LunAddress, State)>) -> Self {
        let (mut word, mut unasked) = (KNOWN, 0);
        for (address, state) in luns {
            for (_, at) in FIELDS.iter().filter(|(flag, _)| state.has(*flag)) {
                word |= 1 << (at + class(address));
            }
            word |= if state.is_volatile() { LOSSY } else { 0 };
            unasked |= u64::from(state.cache().is_none()) << class(address);
        }
        // A driver that has not asked about a LUN's cache may never flush it.
        Self(word & !unasked)
    }

    /// Gives the LUN at `address`, which is one of `all`, what can be told of its last state.
    pub(super) fn restore(
        self,
        address: LunAddress,
        all: impl Iterator<Item = LunAddress>,
        state: &mut State,
    ) {
        let [on, off, protected] = FIELDS.map(|(_, at)| self.0 >> (at + class(address)) & 1 == 1);
        state.set_cache((on || off).then_some(!off));
        let is_alone = || all.filter(|&other| class(other) == class(address)).count() == 1;
        state.set(Flag::Protected, protected && is_alone());
        state.set(Flag::PowerOn, self.0 & LOSSY != 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn restored(luns: &[(u16, &[Flag])]) -> Vec<State> {
        let luns = luns.iter().map(|&(lun, flags)| (LunAddress::new(0, lun).unwrap(), with(flags)));
        let saved_state = SavedState::of(luns.clone());
        let restore = |(address, _)| {
            let mut state = State::default();
            saved_state.restore(address, luns.clone().map(|(address, _)| address), &mut state);
            state
        };
        luns.clone().map(restore).collect()
    }

    fn with(flags: &[Flag]) -> State {
        State(flags.iter().map(|&flag| flag as u16).sum())
    }

    #[test]
    fn the_layout_never_changes() {
        let luns = [(0, 1, Flag::CacheOn), (1, 0, Flag::CacheOff), (0, 22, Flag::Protected)];
        let luns = luns.map(|(t, lun, flag)| (LunAddress::new(t, lun).unwrap(), with(&[flag])));
        assert_eq!(SavedState::of(luns.into_iter()).0, 0xc000_0400_0800_0002);
    }

    #[test]
    fn cache_modes_come_back_unnoticed() {
        let flags: [&[Flag]; 3] = [&[Flag::CacheOn], &[Flag::CacheOff], &[]];
        assert_eq!(restored(&[(0, flags[0]), (1, flags[1]), (2, flags[2])]), flags.map(with));
    }

    #[test]
    fn a_lun_that_was_never_asked_about_gets_no_cache_from_another() {
        assert_eq!(restored(&[(0, &[Flag::CacheOn]), (20, &[])]), [State::default(); 2]);
    }

    #[test]
    fn luns_that_share_bits_get_no_cache_and_no_other_luns_protection() {
        let states = restored(&[(0, &[Flag::CacheOn, Flag::Protected]), (20, &[Flag::CacheOff])]);
        assert_eq!(states, [with(&[Flag::CacheOff, Flag::PowerOn]); 2]);
    }
}
