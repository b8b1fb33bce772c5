//! `GET_VRING_BASE`, by which a front end takes a ring back.

use vhost::vhost_user::message::VhostUserVirtioFeatures;
use virtq::{Position, TokenArea};

use super::start::is_at_start;
use super::{Environment, Vring, Vrings};
use crate::vhost_user::error::Error;

impl Vrings {
    /// Stops a ring until its next `SET_VRING_KICK`, and returns where it got to.
    pub(in crate::vhost_user) async fn stop(
        &mut self,
        index: u32,
        environment: &Environment,
    ) -> Result<Position, Error> {
        let at = self.find(index)?;
        self.pause(at..at + 1).await;
        let ring = &mut self.rings[at];
        let (position, was_started) = (ring.position.unwrap_or(Position(0)), ring.started);
        ring.awaits_token |= was_started;
        ring.was_used |= !is_at_start(position, environment);
        ring.stop();
        self.is_log_abandoned = true;

        let is_migration = environment.has(VhostUserVirtioFeatures::LOG_ALL);
        if (was_started || is_migration) && self.rings.iter().all(|ring| !ring.started) {
            let stopped = self.rings.iter_mut().filter_map(|ring| {
                std::mem::take(&mut ring.awaits_token).then(|| ring.token_area(environment))?
            });
            self.migration.depart(&stopped.collect::<Vec<_>>(), is_migration).await;
        }
        Ok(position)
    }
}

impl Vring {
    pub(super) fn token_area(&self, environment: &Environment) -> Option<TokenArea> {
        let config = environment.config(self.size?, self.addresses?, self.position).ok()?;
        config.token_area(&environment.memory.map.lease()).ok()
    }
}
