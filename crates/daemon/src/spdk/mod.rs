//! SPDK's JSON-RPC methods and configuration files, as a translation onto our specs.
//!
//! Most methods only edit a `Draft` of the topology. Over RPC the daemon then applies what was
//! edited, and for a [file](mod@file) the edits add up to the topology to run. So nothing is stored
//! that a topology cannot say, apart from keys.

mod args;
mod bdevs;
mod crypto;
mod describe;
mod draft;
mod examine;
pub mod file;
mod framework;
mod iostat;
mod names;
mod qos;
mod raid;
mod rbd;
mod save;
mod stores;
mod unsupported;
mod vhost;
mod volumes;

use std::mem;
use std::path::{Path, PathBuf};
use std::time::Instant;

use engine::topology::{Id, Problem};
use engine::{Engine, Session};
use parking_lot::Mutex;
use rpc::{Error, Params};
use rustix::io::Errno;
use serde_json::{Value as Json, json};

use self::args::Args;
use self::draft::Draft;

const CALLS: &[&[Call]] = &[
    framework::CALLS,
    bdevs::CALLS,
    describe::CALLS,
    iostat::CALLS,
    qos::CALLS,
    crypto::CALLS,
    raid::CALLS,
    rbd::CALLS,
    stores::CALLS,
    volumes::CALLS,
    vhost::CALLS,
];

/// The most calls that wait for their bases, which is as many as a topology has resources.
const MAX_WAITING: usize = 4096;

const TURN_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(2);

type Reply = Result<Json, Error>;
type Edit = fn(&mut Draft, &Args) -> Reply;

/// One of SPDK's methods.
struct Call {
    name: &'static str,
    /// The parameters that the method reads, between spaces. Any other is refused, unless it is zero.
    takes: &'static str,
    /// The parameters that mean nothing here, and are logged.
    ignores: &'static str,
    kind: MethodKind,
}

#[derive(Clone, Copy)]
enum MethodKind {
    Query(fn(&Draft, &Args) -> Reply),
    Edit(Edit),
    /// The method needs running resources. In a file, the edit stands for it if there is one.
    Act(fn(&Spdk, &mut Session, &Args) -> Reply, Option<Edit>),
}

impl Call {
    const fn new(name: &'static str, takes: &'static str, kind: MethodKind) -> Self {
        Self { name, takes, ignores: "", kind }
    }

    const fn ignoring(self, ignores: &'static str) -> Self {
        Self { ignores, ..self }
    }

    fn all() -> impl Iterator<Item = &'static Self> {
        CALLS.iter().copied().flatten()
    }

    fn named(name: &str) -> Option<&'static Self> {
        Self::all().find(|call| call.name == name)
    }
}

/// A refusal as SPDK words it, with a negative errno and glibc's text, which scripts look for.
fn refusal(errno: Errno, problem: Problem) -> Error {
    let text = match errno {
        Errno::BUSY => "Device or resource busy",
        Errno::EXIST => "File exists",
        Errno::INVAL => "Invalid argument",
        Errno::NODEV => "No such device",
        Errno::NOENT => "No such file or directory",
        Errno::NOSPC => "No space left on device",
        Errno::NOTSUP => "Operation not supported",
        _ => &errno.to_string(),
    };
    Error::new(-errno.raw_os_error(), format!("{text}: {problem}"))
}

fn is_missing_base(error: &Error) -> bool {
    error.code() == -Errno::NODEV.raw_os_error()
}

type Waiting = Option<Vec<(&'static Call, Args)>>;

pub struct Spdk {
    /// Where controllers' sockets go.
    sockets: PathBuf,
    keys: PathBuf,
    state_dir: PathBuf,
    started: Instant,
    registry: engine::Registry,
    /// Held by each change, since a change edits a copy of the topology.
    turn: Mutex<()>,
    /// Held while a private file is written, since all writers of a file stage it under one name.
    writing: Mutex<()>,
    /// `Some` while a configuration is being loaded, in which SPDK puts layers before their bases.
    waiting: Mutex<Waiting>,
}

impl Spdk {
    pub fn new(socket_dir: Option<PathBuf>, control: &Path, state_dir: &Path) -> Self {
        let sockets = socket_dir.unwrap_or_else(|| control.with_file_name(""));
        let (keys, started) = (state_dir.join("keys"), Instant::now());
        Self {
            sockets,
            keys,
            state_dir: state_dir.to_owned(),
            started,
            registry: crate::registry(),
            turn: Mutex::default(),
            writing: Mutex::default(),
            waiting: Mutex::default(),
        }
    }

    /// Whether `method` is for [`Self::change`].
    pub(crate) fn is_change(method: &str) -> bool {
        Call::named(method).is_some_and(|call| !matches!(call.kind, MethodKind::Query(_)))
    }

    /// Whether `method` is for [`Self::query`], if it is no change.
    pub(crate) fn knows(method: &str) -> bool {
        Call::named(method).is_some() || unsupported::knows(method)
    }

    pub(crate) fn query(&self, engine: &Engine, method: &str, params: &Params) -> Reply {
        match Call::named(method) {
            Some(call @ Call { kind: MethodKind::Query(answer), .. }) => {
                answer(&Draft::of(self, engine), &Args::of_request(call, params)?)
            }
            _ => unsupported::answer(method),
        }
    }

    pub(crate) fn change(&self, session: &mut Session, method: &str, params: &Params) -> Reply {
        let call = Call::named(method).ok_or_else(|| Error::method_not_found(method))?;
        let args = Args::of_request(call, params)?;
        // A change that hangs with its storage is not waited for. `Draft::commit` notices a clash.
        let _turn = self.turn.try_lock_for(TURN_TIMEOUT);
        let reply = self.act(session, call, &args);
        let Some(mut waiting) = self.waiting.lock().take() else { return reply };

        let placeholder = match call.name {
            "bdev_split_create" => Some(json!([])),
            "bdev_crypto_create" | "bdev_passthru_create" => Some(json!(args.text("name").ok())),
            _ => None,
        };
        let may_wait = reply.as_ref().is_err_and(is_missing_base) && waiting.len() < MAX_WAITING;
        let reply = match placeholder.filter(|_| may_wait) {
            Some(placeholder) => {
                tracing::info!("{method} waits for its base");
                waiting.push((call, args));
                Ok(placeholder)
            }
            None => {
                self.retry(session, &mut waiting);
                reply
            }
        };
        *self.waiting.lock() = Some(waiting);
        reply
    }

    fn act(&self, session: &mut Session, call: &Call, args: &Args) -> Reply {
        match call.kind {
            MethodKind::Query(answer) => answer(&Draft::of(self, session), args),
            MethodKind::Edit(edit) => self.edit(session, |draft| edit(draft, args)),
            MethodKind::Act(act, _) => act(self, session, args),
        }
    }

    /// Makes the daemon what `edit` makes of a draft.
    fn edit<T>(
        &self,
        session: &mut Session,
        edit: impl FnOnce(&mut Draft) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let engine = session.engine();
        let mut draft = Draft::of(self, &engine);
        let edited = edit(&mut draft).and_then(|reply| qos::link(&mut draft).map(|()| reply));
        let written = mem::take(&mut draft.written);
        let committed = edited.and_then(|reply| draft.commit(session).map(|()| reply));
        committed.inspect_err(|_| written.undo(self))
    }

    /// Locks the resources that `find` picks, for a method that acts on them directly. They are
    /// looked up again once they are locked, since the names may have changed during the wait.
    fn lock(
        &self,
        session: &mut Session,
        find: impl Fn(&Draft) -> Result<Vec<Id>, Error>,
    ) -> Result<(), Error> {
        let mut locked = Vec::new();
        loop {
            let wanted = find(&Draft::of(self, session))?;
            if wanted == locked {
                return Ok(());
            }
            session.lock(wanted.iter().cloned())?;
            locked = wanted;
        }
    }

    /// Tries the waiting calls again. Calls that fail keep waiting, and say why when the loading ends.
    fn retry(&self, session: &mut Session, waiting: &mut Vec<(&'static Call, Args)>) {
        let mut before = usize::MAX;
        while mem::replace(&mut before, waiting.len()) > waiting.len() {
            waiting.retain(|(call, args)| self.act(session, call, args).is_err());
        }
    }

    fn begin_loading(&self, _: &mut Session, _: &Args) -> Reply {
        self.waiting.lock().get_or_insert_default();
        Ok(true.into())
    }

    fn end_loading(&self, session: &mut Session, _: &Args) -> Reply {
        let waiting = self.waiting.lock().take();
        for (call, args) in waiting.into_iter().flatten() {
            let placed = |error: Error| Error::new(error.code(), format!("{}: {error}", call.name));
            self.act(session, call, &args).map_err(placed)?;
        }
        Ok(true.into())
    }
}
