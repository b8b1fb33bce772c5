//! From the greeting to the choice of an export. This runs on the background thread, since TLS and
//! the lists of a large pool take far longer than a polling core may spend on one turn.

use std::io;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use executor::{Activity, Alarm, Local, Poller};
use queue_runtime::WorkerGuard;
use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use super::connection::{Connection, Phase, Transmission};
use super::options::{Choices, Fields, MALFORMED, Responder};
use super::permit::Permit;
use super::selection::Negotiated;
use super::socket::{Client, Readiness};
use super::{Shared, protocol_error};
use crate::wire::{Greeting, OptionHeader, answer, handshake, magic, option};

const MAX_OPTION: usize = 64 << 10;
const OFFERED_FLAGS: u16 = handshake::FIXED_NEWSTYLE | handshake::NO_ZEROES;
const TIMEOUT: Duration = Duration::from_secs(10);

/// How long a client of a full server waits for a place, and how often it looks. It may have just
/// closed a connection whose core has yet to notice.
const FULL_TIMEOUT: Duration = Duration::from_millis(500);
const FULL_RETRY: Duration = Duration::from_millis(5);

/// What the server does once its answers are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NextStep {
    ReadFlags,
    ReadOption,
    StartTls,
    Close,
}

/// A handshake at any point, even in the middle of a message.
pub(super) struct Handshake {
    pub(super) next: NextStep,
    /// Whether the answer to `EXPORT_NAME` ends in zeros.
    pub(super) has_padding: bool,
    pub(super) choices: Choices,
    /// What has come of the next message. No byte beyond that message is read, so none that was sent
    /// in plain text can pass for one that was sent under TLS.
    pub(super) input: Vec<u8>,
    /// The answers that are still to be sent.
    pub(super) output: Vec<u8>,
    deadline: Instant,
    full_deadline: Option<Instant>,
    _permit: Permit,
}

/// What one step of a handshake has come to.
enum Step {
    Waiting,
    WaitingForPlace,
    Progress,
    Closed,
    /// The last answers stay unsent until the connection is counted and its channel is open.
    Chosen(Negotiated),
}

impl Handshake {
    pub(super) fn new(shared: &Shared) -> Self {
        let (magic, style) = (magic::GREETING.into(), magic::OPTION.into());
        Self {
            next: NextStep::ReadFlags,
            has_padding: false,
            choices: Choices::default(),
            input: Vec::new(),
            output: Greeting { magic, style, flags: OFFERED_FLAGS.into() }.as_bytes().into(),
            deadline: Instant::now() + TIMEOUT,
            full_deadline: None,
            _permit: shared.handshakes.take(),
        }
    }

    fn step(&mut self, shared: &Shared, client: &mut Client, now: Instant) -> io::Result<Step> {
        if now >= self.deadline {
            return Err(protocol_error("it chose no export within 10 s"));
        }
        let stream = &mut client.stream;
        let sent = if self.output.is_empty() { 0 } else { stream.write(&self.output)? };
        self.output.drain(..sent);
        if !stream.flush()? || !self.output.is_empty() {
            return Ok(if sent > 0 { Step::Progress } else { Step::Waiting });
        }
        let wanted = match (self.next, OptionHeader::read_from_prefix(&self.input)) {
            (NextStep::Close, _) => return Ok(Step::Closed),
            (NextStep::StartTls, _) => {
                let tls = shared.tls.as_ref().ok_or_else(|| protocol_error("there is no TLS"))?;
                stream.start_tls(tls.session().map_err(io::Error::other)?);
                self.next = NextStep::ReadOption;
                return Ok(Step::Progress);
            }
            (NextStep::ReadFlags, _) => size_of::<U32>(),
            (NextStep::ReadOption, Err(_)) => size_of::<OptionHeader>(),
            (NextStep::ReadOption, Ok((header, _))) => {
                let len = header.len.get() as usize;
                if header.magic != magic::OPTION || len > MAX_OPTION {
                    return Err(protocol_error("it sent what is no option, or one of over 64 KiB"));
                }
                size_of::<OptionHeader>() + len
            }
        };
        let had = self.input.len();
        if had < wanted {
            self.input.resize(wanted, 0);
            let (count, may_have_more) = client.read(&mut self.input[had..])?;
            self.input.truncate(had + count);
            // Reading is what makes TLS produce its own handshake messages.
            client.stream.flush()?;
            return Ok(if may_have_more { Step::Progress } else { Step::Waiting });
        }
        let message = std::mem::take(&mut self.input);
        match OptionHeader::read_from_prefix(&message) {
            Ok((header, data)) if self.next == NextStep::ReadOption => {
                let option = header.option.get();
                if matches!(option, option::GO | option::EXPORT_NAME)
                    && shared.is_full()
                    && now < *self.full_deadline.get_or_insert(now + FULL_TIMEOUT)
                {
                    self.input = message;
                    return Ok(Step::WaitingForPlace);
                }
                self.answer(shared, stream.is_tls(), option, data)
            }
            _ => self.take_flags(&message),
        }
    }

    fn take_flags(&mut self, message: &[u8]) -> io::Result<Step> {
        let flags = U32::read_from_bytes(message).ok().map(U32::get);
        let flags = flags.filter(|flags| flags & !u32::from(OFFERED_FLAGS) == 0);
        let flags = flags.ok_or_else(|| protocol_error("its flags are not NBD's"))?;
        self.has_padding = flags & u32::from(handshake::NO_ZEROES) == 0;
        self.next = NextStep::ReadOption;
        Ok(Step::Progress)
    }

    fn answer(
        &mut self,
        shared: &Shared,
        is_tls: bool,
        option: u32,
        data: &[u8],
    ) -> io::Result<Step> {
        let needs_tls = shared.tls.is_some() && !is_tls;
        let mut responder =
            Responder { shared, choices: &mut self.choices, answers: &mut self.output };
        let verdict = match option {
            option::ABORT => Ok(None),
            option::STARTTLS if needs_tls => Fields(data).end().map(|()| None),
            option::EXPORT_NAME if needs_tls => return Err(protocol_error("it did not start TLS")),
            _ if needs_tls => Err((answer::TLS_REQUIRED, "this export needs TLS")),
            option::EXPORT_NAME => {
                let name = str::from_utf8(data).map_err(|_| MALFORMED);
                let chosen = name.and_then(|name| responder.choose(name));
                let chosen = chosen.map_err(|(_, cause)| protocol_error(cause))?;
                let info = responder.describe(&chosen.disk);
                self.output.extend(info.as_bytes());
                self.output.extend(vec![0; if self.has_padding { handshake::PADDING } else { 0 }]);
                return Ok(Step::Chosen(chosen));
            }
            _ => responder.consider(option, Fields(data)),
        };
        let (answer, text) = verdict.as_ref().err().copied().unwrap_or((answer::ACK, ""));
        responder.answer(option, answer, &[text.as_bytes()]);
        if option == option::ABORT {
            self.next = NextStep::Close;
        } else if needs_tls && answer == answer::ACK {
            self.next = NextStep::StartTls;
        }
        Ok(verdict.ok().flatten().map_or(Step::Progress, Step::Chosen))
    }
}

/// Takes a handshake one step further in each turn.
pub(super) struct HandshakeWorker {
    readiness: Readiness,
    state: Option<(Client, Handshake)>,
    shared: Arc<Shared>,
    has_work: bool,
    local: Local,
    alarm: Alarm,
    guard: WorkerGuard<Connection>,
}

impl HandshakeWorker {
    pub(super) fn new(
        (shared, client, handshake): (Arc<Shared>, Client, Handshake),
        local: &Local,
        waker: &Waker,
        guard: WorkerGuard<Connection>,
    ) -> io::Result<Self> {
        Ok(Self {
            readiness: Readiness::watch(local, &client, waker)?,
            state: Some((client, handshake)),
            shared,
            has_work: true,
            local: local.clone(),
            alarm: Alarm::new(local, waker),
            guard,
        })
    }

    fn finish(&mut self, next: impl FnOnce(&Shared, &Client, Handshake) -> Phase) -> Activity {
        if let Some((client, handshake)) = self.state.take() {
            let phase = next(&self.shared, &client, handshake);
            self.guard.hand_back(Connection { shared: self.shared.clone(), phase, client });
        }
        Activity::Finished
    }
}

impl Poller for HandshakeWorker {
    fn poll(&mut self) -> Activity {
        if self.guard.is_to_stop() {
            return self.finish(|_, _, handshake| Phase::Handshake(handshake));
        }
        let Some((client, handshake)) = &mut self.state else { return Activity::Finished };
        let now = self.local.now();
        if !(self.readiness.take() || self.has_work || now >= handshake.deadline) {
            return Activity::Idle;
        }
        let step = handshake.step(&self.shared, client, now);
        self.has_work = !matches!(step, Ok(Step::Waiting));
        match step {
            Ok(Step::Progress) => return Activity::Worked,
            Ok(Step::Waiting) => self.alarm.set(handshake.deadline),
            Ok(Step::WaitingForPlace) => self.alarm.set(now + FULL_RETRY),
            Ok(Step::Closed) => return self.finish(|_, _, _| Phase::Ended(Ok(()), None)),
            Err(error) => return self.finish(|_, _, _| Phase::Ended(Err(error), None)),
            Ok(Step::Chosen(chosen)) => {
                return self.finish(|shared, client, handshake| {
                    match Transmission::begin(shared, client, chosen, &handshake.output) {
                        Ok(transmission) => Phase::Transmission(transmission),
                        Err(error) => Phase::Ended(Err(error), None),
                    }
                });
            }
        }
        Activity::Idle
    }

    fn park(&mut self) -> bool {
        true
    }

    fn unpark(&mut self) {}
}
