//! Runs the threads of all stacks by the [`Schedule`].

use std::collections::BTreeSet;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use control_api::text::list;
use engine::Session;
use engine::topology::{Id, Problem};

use super::link::{Channel, Link};
use super::plan::{Plan, sockets_of};
use super::schedule::{Schedule, Step};
use super::spawn;
use super::stack::{Command, Stack};

/// How long closing and opening a stack may take, at the least.
const STEP_TIMEOUT: Duration = Duration::from_secs(120);

/// How long an overdue stack is still waited for, once the successor has been killed.
const LAST_WAIT: Duration = Duration::from_secs(5);

/// A stack's index, with the outcome of its step, or with `None` as its thread ends.
type Event = (usize, Option<Result<(), Problem>>);

/// The stacks of one upgrade.
pub(super) struct Stacks {
    commands: Vec<Sender<Command>>,
    events: Receiver<Event>,
    /// Each stack's name in messages.
    names: Vec<String>,
    /// The stacks whose threads run, and are not overdue.
    awaited: BTreeSet<usize>,
    schedule: Schedule,
    step_timeout: Duration,
}

impl Stacks {
    /// Starts a thread for each stack, and pauses none.
    pub(super) fn new(
        session: &Session,
        plan: &Plan,
        channels: Vec<Channel>,
        drain_timeout: Duration,
    ) -> Result<Self, Problem> {
        let (declared, (sender, events)) = (session.declared(), mpsc::channel());
        let mut commands = Vec::new();
        for (index, (ids, channel)) in plan.stacks.iter().cloned().zip(channels).enumerate() {
            let (session, sockets) = (session.split_off(&ids), sockets_of(&plan.sockets, &ids));
            let stack = Stack { index, ids, session, sockets, channel, drain_timeout };
            let ((to_stack, inbox), sender) = (mpsc::channel(), sender.clone());
            spawn(move || {
                // No one listens once a stack has been given up as overdue.
                stack.run(&inbox, |outcome| drop(sender.send((index, Some(outcome)))));
                drop(sender.send((index, None)));
            })?;
            commands.push(to_stack);
        }
        let name = |ids: &BTreeSet<Id>| {
            let stack = declared.topology.part(ids);
            format!("the stack of {}", list(stack.bottom_up().iter().map(|(id, _)| id).take(2)))
        };
        let has_storage = |ids: &BTreeSet<Id>| ids.iter().any(|id| id.section.stores_data());
        Ok(Self {
            commands,
            events,
            names: plan.stacks.iter().map(name).collect(),
            awaited: (0..plan.stacks.len()).collect(),
            schedule: Schedule::new(plan.stacks.iter().map(has_storage), Instant::now()),
            step_timeout: drain_timeout.max(STEP_TIMEOUT),
        })
    }

    /// Returns once all stacks are open in the successor, with the time since which the first of
    /// them has been paused.
    pub(super) fn move_all(&mut self) -> Result<Instant, Problem> {
        let mut paused_at = vec![Instant::now(); self.commands.len()];
        while !self.schedule.is_ready() {
            let now = Instant::now();
            let overdue = self.schedule.overdue(self.step_timeout, now);
            if let Some(&index) = overdue.first() {
                self.awaited.retain(|index| !overdue.contains(index));
                let (name, timeout) = (&self.names[index], self.step_timeout);
                let cause = format!("{name} could not be closed and opened within {timeout:?}");
                return Err(Problem::new(
                    cause,
                    "check the storage, or give a longer --drain-timeout",
                ));
            }
            for (index, step) in self.schedule.begin_steps(now) {
                match step {
                    Step::Move => paused_at[index] = now,
                    Step::Return => {
                        let name = &self.names[index];
                        tracing::info!("{name} goes on here while slower storage is handed over");
                    }
                }
                // A thread that has ended has reported why.
                let _ = self.commands[index].send(Command::Step(step));
            }
            let first = self.events.recv_timeout(self.schedule.time_left(self.step_timeout, now));
            for (index, outcome) in first.into_iter().chain(self.events.try_iter()) {
                outcome.transpose()?;
                self.schedule.end_step(index, Instant::now());
            }
        }
        Ok(paused_at.into_iter().min().unwrap_or_else(Instant::now))
    }

    /// Leaves the stacks to the successor.
    pub(super) fn commit(self) {
        self.commands.iter().for_each(|stack| drop(stack.send(Command::Commit)));
    }

    /// Has each stack served here again, and kills the successor. A stack whose storage hangs is
    /// left to its thread.
    pub(super) fn take_back(mut self, link: &Link) {
        self.commands.clear();
        // A successor that closes a stack in order leaves its connections fit for use.
        while !self.awaited.is_empty()
            && let Ok((index, outcome)) = self.events.recv_timeout(self.step_timeout)
        {
            self.awaited.retain(|&it| it != index || outcome.is_some());
        }
        link.kill();
        while self.events.recv_timeout(LAST_WAIT).is_ok() {}
    }
}
