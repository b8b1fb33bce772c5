//! The predecessor's thread for one stack, which moves it to the successor and takes it back.

use std::collections::BTreeSet;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};
use std::{mem, thread};

use engine::topology::{Id, Problem};
use engine::{HandoverStates, KeptSockets, Session};
use virtio_devices::{Frozen, Handover};

use super::link::{Channel, failed};
use super::messages::{Payload, Progress, Request};
use super::schedule::Step;
use super::wire::Message;
use super::{handover_problem, transfer};

/// How long a stack that has returned keeps its VMMs, while it cannot be opened for a cause that
/// may pass. After that, they must connect again once the supervisor has started it.
const REOPEN_TIMEOUT: Duration = Duration::from_secs(60);
const REOPEN_INTERVAL: Duration = Duration::from_millis(250);

/// A command for a stack's thread. When the sender is dropped, the upgrade has failed.
pub(super) enum Command {
    Step(Step),
    /// The successor serves.
    Commit,
}

pub(super) struct Stack {
    pub(super) index: usize,
    pub(super) ids: BTreeSet<Id>,
    /// Locks the stack, also if its storage hangs and the thread outlasts the upgrade.
    pub(super) session: Session,
    pub(super) sockets: KeptSockets,
    pub(super) channel: Channel,
    pub(super) drain_timeout: Duration,
}

impl Stack {
    /// Does each step, and reports its outcome. On a failure it returns with the stack served here.
    pub(super) fn run(self, commands: &Receiver<Command>, report: impl Fn(Result<(), Problem>)) {
        while let Ok(Command::Step(Step::Move)) = commands.recv() {
            let (frozen, mut payload) = match self.pause() {
                Ok(paused) => paused,
                Err(problem) => return report(Err(problem)),
            };
            let mut outcome = self.move_away(&mut payload);
            if outcome.is_ok() {
                report(Ok(()));
                if let Ok(Command::Commit) = commands.recv() {
                    // Dropping these would remove the successor's sockets.
                    return mem::forget((frozen, self.sockets));
                }
                let request = Request { close: Some(self.index), ..Request::default() };
                let answer = self.channel.ask(&request, &[], &[]);
                outcome = answer.and_then(|answer| self.accept_return(answer, &mut payload));
            }
            if let Err(problem) = &outcome {
                // The other stacks need not wait until this one is open again.
                report(Err(problem.clone()));
            }
            let reopened = self.reopen(payload, frozen);
            if outcome.is_ok() || reopened.is_err() {
                report(reopened);
            }
        }
    }

    /// Freezes the stack's devices, and takes what it needs to be opened again if closing fails.
    fn pause(&self) -> Result<(Frozen, Payload), Problem> {
        self.channel.check()?;
        let names = self.ids.iter().map(Id::to_string).collect();
        let frozen = self.session.cores.freeze_devices(names, self.drain_timeout);
        let frozen = frozen.map_err(handover_problem)?;
        let sessions = frozen.export().map_err(handover_problem)?.into_parts();
        let closed = self.session.save(&self.ids)?;
        Ok((frozen, Payload { closed, sessions, ..Payload::default() }))
    }

    fn move_away(&self, payload: &mut Payload) -> Result<(), Problem> {
        let closed = transfer::close(&self.session, &self.ids, payload, self.drain_timeout);
        let answer = closed.and_then(|()| {
            let (resources, postscripts, fds) = payload.encode();
            let (open, postscripts) = (Some(self.index), Some(postscripts));
            let request = Request { open, close: None, resources, postscripts };
            self.channel.ask(&request, &payload.sessions.0, &fds)
        });
        // Only the successor's final states are to be restored here.
        payload.finals.clear();
        match answer? {
            Message { body: Progress::Opened(_), .. } => Ok(()),
            answer => self
                .accept_return(answer, payload)
                .and_then(|()| Err(self.channel.reject("no cause"))),
        }
    }

    /// Puts the states that the successor has given back in the place of those that it was sent.
    fn accept_return(
        &self,
        answer: Message<Progress>,
        payload: &mut Payload,
    ) -> Result<(), Problem> {
        let Progress::Closed { error, resources, postscripts, .. } = answer.body else {
            return Err(self.channel.reject(format_args!("{:?}", answer.body)));
        };
        let registry = self.session.registry();
        let returned = Payload::decode(registry, [resources, postscripts], (vec![], answer.fds));
        let mut returned = returned.map_err(|error| self.channel.reject(error))?;
        returned.closed.retain(|id, _| self.ids.contains(id));
        payload.closed.append(&mut returned.closed);
        payload.finals = returned.finals;
        error.map_or(Ok(()), |why| Err(failed(format_args!("the new daemon has failed: {why}"))))
    }

    /// Opens the stack here again, and resumes as many of its devices as have started.
    fn reopen(&self, payload: Payload, frozen: Frozen) -> Result<(), Problem> {
        let Payload { closed, finals, sessions: (bytes, fds) } = payload;
        let mut claims = Vec::new();
        let restored = transfer::restore_finals(&self.session, finals, &mut claims);
        let started = self.start(closed);
        if let Err(error) = self.session.cores.import(Handover::from_parts(bytes, fds)) {
            tracing::error!("{error}; its VMM must connect again");
        }
        drop((frozen, claims));
        started.and(restored)
    }

    fn start(&self, mut states: HandoverStates) -> Result<(), Problem> {
        let start = Instant::now();
        loop {
            let copies = states.iter().map(|(id, it)| Some((id.clone(), it.try_clone().ok()?)));
            let copies = copies.collect::<Option<_>>();
            match (self.session.take_over(states, &self.sockets), copies) {
                (Err(it), Some(copies)) if it.may_pass && start.elapsed() < REOPEN_TIMEOUT => {
                    states = copies;
                }
                (outcome, _) => return outcome,
            }
            thread::sleep(REOPEN_INTERVAL);
        }
    }
}
