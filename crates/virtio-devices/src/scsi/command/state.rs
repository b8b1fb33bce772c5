//! All that commands can change about a disk, apart from its data.

use super::Sense;

/// A set of flags, small enough for every core to read at once and without a lock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct State(pub(crate) u16);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub(crate) enum Flag {
    /// The operator's choice, which no command changes.
    ReadOnly = 1 << 0,
    /// The driver knows that there is a write cache. With neither this nor `CacheOff` it has not
    /// asked, so it may never flush, and writes are durable when they complete.
    CacheOn = 1 << 1,
    CacheOff = 1 << 2,
    /// SWP and D_SENSE of the control mode page.
    Protected = 1 << 3,
    DescriptorSense = 1 << 4,
    Stopped = 1 << 5,

    // Unit attentions.
    PowerOn = 1 << 8,
    UnitReset = 1 << 9,
    NexusLost = 1 << 10,
    CapacityChanged = 1 << 11,
    LunsChanged = 1 << 12,
}

/// The unit attentions, in order of precedence (SAM-5, 5.14).
const ATTENTIONS: [(Flag, Sense); 5] = [
    (Flag::PowerOn, Sense::POWER_ON),
    (Flag::UnitReset, Sense::UNIT_RESET),
    (Flag::NexusLost, Sense::NEXUS_LOST),
    (Flag::CapacityChanged, Sense::CAPACITY_CHANGED),
    (Flag::LunsChanged, Sense::LUNS_CHANGED),
];
const ANY_ATTENTION: u16 = 0xff00;
const SETTINGS: u16 = Flag::Protected as u16 | Flag::DescriptorSense as u16 | Flag::Stopped as u16;

impl State {
    #[inline]
    pub(crate) fn has(self, flag: Flag) -> bool {
        self.0 & flag as u16 != 0
    }

    pub(crate) fn set(&mut self, flag: Flag, on: bool) {
        self.0 = if on { self.0 | flag as u16 } else { self.0 & !(flag as u16) };
    }

    /// Whether there is a write cache, if the driver has been told.
    pub(crate) fn cache(self) -> Option<bool> {
        (self.has(Flag::CacheOn) || self.has(Flag::CacheOff)).then(|| self.has(Flag::CacheOn))
    }

    pub(crate) fn set_cache(&mut self, cache: Option<bool>) {
        self.set(Flag::CacheOn, cache == Some(true));
        self.set(Flag::CacheOff, cache == Some(false));
    }

    #[inline]
    pub(crate) fn needs_attention(self) -> bool {
        self.0 & ANY_ATTENTION != 0
    }

    /// The most urgent unit attention, which is reported only once.
    pub(crate) fn take_attention(&mut self) -> Option<Sense> {
        let (flag, sense) = ATTENTIONS.into_iter().find(|&(flag, _)| self.has(flag))?;
        self.set(flag, false);
        Some(sense)
    }

    /// Whether a restart would lose anything besides the cache mode.
    pub(crate) fn is_volatile(self) -> bool {
        self.0 & (ANY_ATTENTION | SETTINGS) != 0
    }

    /// Puts the settings back to their defaults. The cache mode stays, since Linux does not ask
    /// for it again after a reset.
    pub(crate) fn reset(&mut self) {
        self.0 &= !SETTINGS;
    }

    /// Runs `act` with no unit attention pending, and keeps those that were for the next command.
    pub(crate) fn deferring_attentions<T>(&mut self, act: impl FnOnce(&mut Self) -> T) -> T {
        let pending = self.0 & ANY_ATTENTION;
        self.clear_attentions();
        let output = act(self);
        self.0 |= pending;
        output
    }

    pub(crate) fn clear_attentions(&mut self) {
        self.0 &= !ANY_ATTENTION;
    }

    #[inline]
    pub(super) fn check_ready(self) -> Result<(), Sense> {
        if self.has(Flag::Stopped) { Err(Sense::STOPPED) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn check_writable(self) -> Result<(), Sense> {
        if self.has(Flag::ReadOnly) {
            Err(Sense::WRITE_PROTECTED)
        } else if self.has(Flag::Protected) {
            Err(Sense::SOFTWARE_PROTECTED)
        } else {
            Ok(())
        }
    }
}
