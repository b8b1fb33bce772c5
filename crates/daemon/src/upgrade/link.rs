//! The predecessor's hold on the new process, which is killed unless it has been told to serve.

use std::fmt::Display;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use engine::topology::Problem;
use parking_lot::Mutex;
use serde::Serialize;

use super::messages::{PROTOCOL, Progress, Request};
use super::wire::{Message, Wire};
use super::{TAKE_OVER, spawn, within};

/// How long the new binary may take to load and say hello.
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// How long the successor may give no sign of life, before it counts as hung.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a killed successor is waited for. One whose storage hangs may never end.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// Explains a failure that leaves this daemon serving.
pub(super) fn failed(cause: impl Display) -> Problem {
    Problem::new(cause, "the old daemon goes on, and its log may say more")
}

/// The successor's process, and the wire to it.
pub(super) struct Link {
    wire: Wire,
    pub(super) pid: u32,
    /// Taken once the process is killed, or told to serve.
    child: Mutex<Option<Child>>,
    /// The first thing that has gone wrong with the successor.
    failure: OnceLock<String>,
}

/// One thread's exchange with the successor: about one stack, or about the upgrade as a whole.
pub(super) struct Channel {
    link: Arc<Link>,
    answers: mpsc::Receiver<Message<Progress>>,
}

impl Link {
    /// Starts `binary` with this process's arguments, for the sake of those that are not in the
    /// manifest. Also returns its version.
    pub(super) fn start(binary: &Path) -> Result<(Arc<Self>, String), Problem> {
        let path = binary.to_owned();
        // The child closes our descriptors as it starts, which may wait for a hung filesystem.
        let this = within(START_TIMEOUT, move || {
            let (ours, theirs) = UnixStream::pair()?;
            let mut command = Command::new(path);
            command.args(env::args_os().skip(1)).env(TAKE_OVER, "1").stdin(OwnedFd::from(theirs));
            let wire = Wire::new(ours);
            wire.set_timeout(START_TIMEOUT)?;
            let child = command.spawn()?;
            Ok(Self { wire, pid: child.id(), child: Some(child).into(), failure: OnceLock::new() })
        })?;
        let this =
            this.unwrap_or(Err(io::Error::from(io::ErrorKind::TimedOut))).map_err(|error| {
                let cause = format!("cannot start {binary:?}: {error}");
                match rustix::io::Errno::from_io_error(&error) {
                    Some(rustix::io::Errno::MFILE) => {
                        Problem::new(cause, "raise the limit on open files")
                    }
                    _ => Problem::new(cause, "give a --binary that the daemon can run"),
                }
            })?;
        match this.wire.receive().map_err(|error| this.lose(&error))?.body {
            Progress::Hello { version, protocols } if protocols.contains(&PROTOCOL) => {
                this.wire.set_timeout(SILENCE_TIMEOUT).map_err(failed)?;
                Ok((Arc::new(this), version))
            }
            _ => Err(failed(format_args!("{binary:?} cannot take over from this version"))),
        }
    }

    /// Begins to read the successor's messages. Returns the main channel, and one for each stack.
    pub(super) fn listen(
        self: &Arc<Self>,
        stacks: usize,
    ) -> Result<(Channel, Vec<Channel>), Problem> {
        let channel = || {
            let (sender, answers) = mpsc::channel();
            (sender, Channel { link: self.clone(), answers })
        };
        let (to_main, main) = channel();
        let (to_stacks, stacks): (Vec<_>, _) = (0..stacks).map(|_| channel()).unzip();
        let this = self.clone();
        spawn(move || {
            let error = loop {
                let message = match this.wire.receive() {
                    Ok(message) => message,
                    Err(error) => break error,
                };
                let sender = match &message.body {
                    Progress::Working => None,
                    Progress::Opened(stack) | Progress::Closed { stack, .. } => {
                        to_stacks.get(*stack)
                    }
                    Progress::Failed(why) => {
                        this.failure.get_or_init(|| format!("the new daemon has failed: {why}"));
                        Some(&to_main)
                    }
                    _ => Some(&to_main),
                };
                // No one listens once the upgrade has failed.
                sender.map(|sender| sender.send(message).is_ok());
            };
            // The channels close only after this, so a stack that is taken back has one user.
            this.lose(&error);
        })?;
        Ok((main, stacks))
    }

    /// Tells the successor to serve. If this succeeds, there is no way back.
    pub(super) fn commit(&self) -> Result<(), Problem> {
        let mut child = self.child.lock();
        let said = child.as_ref().map(|_| self.wire.say(&Request::default()));
        if let Some(Ok(())) = said {
            *child = None;
            return Ok(());
        }
        drop(child);
        Err(self.lose(&said.and_then(Result::err).unwrap_or(io::ErrorKind::BrokenPipe.into())))
    }

    /// Kills the successor, unless it serves. Returns once it has let go of everything.
    pub(super) fn kill(&self) -> Option<ExitStatus> {
        let mut slot = self.child.lock();
        let (mut child, start) = (slot.take()?, Instant::now());
        let killed = child.kill();
        // A grandchild may keep the wire open, and the thread that reads it must end.
        self.wire.shut_down();
        killed.ok()?;
        while start.elapsed() < EXIT_TIMEOUT {
            match child.try_wait().ok()? {
                None => thread::sleep(Duration::from_millis(1)),
                status => return status,
            }
        }
        // Without this thread, a zombie is left.
        let _ = spawn(move || drop(child.wait()));
        None
    }

    /// Kills a successor that cannot be talked to, and explains why.
    fn lose(&self, error: &io::Error) -> Problem {
        let problem = failed(self.failure.get_or_init(|| match self.kill() {
            _ if error.kind() == io::ErrorKind::WouldBlock => {
                "the new daemon has not answered in time".into()
            }
            Some(status) if is_hang_up(error) => {
                format!("the new daemon has ended early ({status})")
            }
            _ => format!("cannot talk to the new daemon: {error}"),
        }));
        // The successor may have reported a failure earlier, and still be there.
        self.kill();
        problem
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

impl Drop for Link {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Channel {
    /// Sends a message, and waits for the answer. After an error the successor has been killed, or
    /// has said that it has failed.
    pub(super) fn ask(
        &self,
        body: &impl Serialize,
        bytes: &[u8],
        fds: &[BorrowedFd],
    ) -> Result<Message<Progress>, Problem> {
        match self.link.wire.send(body, bytes, fds) {
            // A successor that has hung up may have said why.
            Err(error) if !is_hang_up(&error) => Err(self.link.lose(&error)),
            _ => self.hear(),
        }
    }

    /// Fails if the successor is known to have failed.
    pub(super) fn check(&self) -> Result<(), Problem> {
        self.link.failure.get().map_or(Ok(()), |cause| Err(failed(cause)))
    }

    /// Waits for the next answer.
    pub(super) fn hear(&self) -> Result<Message<Progress>, Problem> {
        match self.answers.recv() {
            Ok(Message { body: Progress::Failed(_), .. }) | Err(_) => {
                Err(failed(self.link.failure.get().map_or("the new daemon is gone", |it| it)))
            }
            Ok(message) => Ok(message),
        }
    }

    /// Kills a successor whose answer makes no sense, and explains why.
    pub(super) fn reject(&self, answer: impl Display) -> Problem {
        self.link.lose(&io::Error::other(format!("it has answered {answer}")))
    }
}
