//! Starting and stopping a scrub, and telling it which members to trust.

use futures_lite::future::block_on;

use super::status::state_of;
use super::{Array, find};
use crate::Error;
use crate::format::table::{Scrub, ScrubMode, TrustRule};
use crate::geometry::{Mask, bit};
use crate::manager::check_redundant;
use crate::shared::{MemberRole, State};

/// Which members a scrub believes in the rows where the redundancy cannot prove which is wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trust {
    /// Trust these mirrors. In RAID 10, each decides for its own pair.
    Mirrors(Vec<String>),
    /// Trust all members but these, which are reconstructed from the rest.
    AllBut(Vec<String>),
    /// Trust the data of a RAID 5 or 6, and compute the parity again.
    Data,
}

impl Trust {
    fn trust_rule(&self, state: &State) -> Result<TrustRule, Error> {
        let geometry = &state.table.geometry;
        let slots = |names: &[String]| -> Result<Mask, Error> {
            names.iter().try_fold(0, |all, name| {
                let listed = find(state, name)?;
                let MemberRole::Serving(slot) = listed.role else {
                    let state = state_of(listed, &state.table);
                    return Err(Error::NotInService { member: name.clone(), state });
                };
                Ok(all | bit(slot))
            })
        };
        let refuse = |why: &str| Err(Error::Trust(why.into()));
        match (self, geometry.parities() > 0) {
            (Self::Mirrors(_), true) => {
                refuse("no one member has all the data; trust the data, or distrust a member")
            }
            (Self::Data, false) => refuse("mirrors have no parity; name the mirror to trust"),
            (Self::Data, true) => Ok(TrustRule::Data),
            (Self::Mirrors(names), false) => {
                let right = slots(names)?;
                match geometry.groups().any(|n| (geometry.group(n) & right).count_ones() > 1) {
                    true => refuse("mirrors of each other may disagree; trust only one of them"),
                    false => Ok(TrustRule::Right(right)),
                }
            }
            (Self::AllBut(names), _) => match slots(names)? {
                wrong if geometry.survives_on(geometry.all() & !wrong) => {
                    Ok(TrustRule::Wrong(wrong))
                }
                _ => refuse("the other members do not hold all the data; distrust fewer"),
            },
        }
    }
}

impl Array {
    /// Starts reading and comparing everything, in the background and across restarts. What
    /// cannot be read is written again. With `repair`, so is a member that RAID 6 or a majority of
    /// mirrors proves wrong. Other rows that disagree stay so, and the [status](Self::status)
    /// names them.
    pub fn scrub(&self, repair: bool) -> Result<(), Error> {
        self.start_scrub(if repair { ScrubMode::Repair } else { ScrubMode::Check }, None)
    }

    /// Starts a [scrub](Self::scrub) that repairs, and that settles by `trust` what it cannot
    /// prove. It never overwrites a mirror that is trusted. `trust` is not stored, so after a
    /// restart the scrub goes on without it.
    pub fn scrub_trusting(&self, trust: &Trust) -> Result<(), Error> {
        self.start_scrub(ScrubMode::Repair, Some(trust))
    }

    fn start_scrub(&self, mode: ScrubMode, trust: Option<&Trust>) -> Result<(), Error> {
        check_redundant(self.shared.geometry.level, "scrub")?;
        let mut state = self.shared.state();
        let trust_rule = trust.map_or(Ok(TrustRule::None), |trust| trust.trust_rule(&state))?;
        if state.table.in_service() != self.shared.geometry.all() {
            return Err(Error::Degraded);
        }
        if (state.table.scrub.mode, state.table.scrub.trust_rule) != (mode, trust_rule) {
            state.table.scrub = Scrub { mode, trust_rule, ..Scrub::default() };
            self.shared.change(&mut state);
        }
        drop(state);
        block_on(self.shared.commit())
    }

    /// Ends a scrub early, if one is running.
    pub fn stop_scrub(&self) -> Result<(), Error> {
        if self.cancel_scrub() { block_on(self.shared.commit()) } else { Ok(()) }
    }

    /// Ends a scrub early, and does not wait until that is [committed](Self::is_committed). Returns
    /// whether one was running.
    pub fn cancel_scrub(&self) -> bool {
        let mut state = self.shared.state();
        let is_running = state.table.scrub.is_running();
        if is_running {
            state.table.scrub.mode = ScrubMode::Ended;
            self.shared.change(&mut state);
        }
        is_running
    }
}
