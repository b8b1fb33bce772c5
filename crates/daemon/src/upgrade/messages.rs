//! The messages between two daemons, as specified in `docs/formats.md`. Every later version must
//! understand what this one sends.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use engine::topology::{Id, Name};
use engine::{HandoverState, HandoverStates, Registry, SocketIdentity};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

/// The version that a predecessor speaks.
pub(super) const PROTOCOL: u32 = 2;

/// The versions that a successor takes over from. In version 1, all stacks move in one pause.
pub(super) const PROTOCOLS: [u32; 2] = [1, PROTOCOL];

/// A message from the successor.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Progress {
    Hello {
        version: String,
        protocols: Vec<u32>,
    },
    /// A sign of life.
    Working,
    Prepared,
    /// The stack with this number is open.
    Opened(usize),
    /// A stack is closed again, as the predecessor asked or because it could not be opened.
    Closed {
        stack: usize,
        error: Option<String>,
        resources: Vec<State>,
        postscripts: Vec<State>,
    },
    Ready,
    Serving,
    Failed(String),
}

/// The predecessor's first message. Its descriptors are the state directory's lock, the control
/// socket, the lifeline if there is one, and then each resource's socket and own.
#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Manifest {
    pub(super) protocol: u32,
    pub(super) pid: u32,
    pub(super) state_dir: OsString,
    pub(super) control: SocketIdentity,
    #[serde(default)]
    pub(super) socket_dir: Option<OsString>,
    pub(super) has_lifeline: bool,
    pub(super) topology: Json,
    pub(super) demo: Vec<Key>,
    /// The resources that run.
    pub(super) resources: Vec<Entry>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Entry {
    pub(super) id: Key,
    /// Whether the resource starts in the successor while it still runs in the predecessor.
    pub(super) overlaps: bool,
    pub(super) socket: Option<SocketIdentity>,
    pub(super) facts: Json,
    pub(super) descriptors: usize,
}

/// Any later message of the predecessor. It is about a stack if it has `open` or `close`. Otherwise
/// it says that all devices are paused if it has `postscripts`, and to serve them if it is empty.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Request {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) open: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) close: Option<usize>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) resources: Vec<State>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) postscripts: Option<Vec<State>>,
}

/// A resource, the facts of its [`HandoverState`], and the number of its descriptors.
#[derive(Debug, Deserialize, Serialize)]
pub(super) struct State(Key, Json, #[serde(default)] usize);

/// A resource's section and name.
#[derive(Debug, Deserialize, Serialize)]
pub(super) struct Key(String, String);

impl Key {
    pub(super) fn of(id: &Id) -> Self {
        Self(id.section.key().into(), id.name.as_str().into())
    }

    pub(super) fn id(&self, registry: &Registry) -> io::Result<Id> {
        let id = registry.section(&self.0).and_then(|it| Ok(it.id(&Name::new(&self.1)?)));
        id.map_err(|problem| io::Error::other(problem.to_string()))
    }
}

/// Takes the next `count` descriptors of a message.
pub(super) fn take_fds(
    fds: &mut impl Iterator<Item = OwnedFd>,
    count: usize,
) -> io::Result<Vec<OwnedFd>> {
    let taken: Vec<_> = fds.take(count).collect();
    (taken.len() == count).then_some(taken).ok_or(io::Error::other("a descriptor is missing"))
}

/// The states and sessions that one daemon gives the other at a pause.
#[derive(Debug, Default)]
pub(super) struct Payload {
    /// The states of resources that have been closed.
    pub(super) closed: HandoverStates,
    /// The final states of resources that run in both daemons.
    pub(super) finals: HandoverStates,
    /// The parts of a [`virtio_devices::Handover`].
    pub(super) sessions: (Vec<u8>, Vec<OwnedFd>),
}

impl Payload {
    /// Returns a message's `resources`, its `postscripts` and its descriptors.
    pub(super) fn encode(&self) -> (Vec<State>, Vec<State>, Vec<BorrowedFd<'_>>) {
        let [resources, postscripts] = [&self.closed, &self.finals].map(|states| {
            states
                .iter()
                .map(|(id, it)| State(Key::of(id), it.facts.clone(), it.fds.len()))
                .collect()
        });
        let fds = self.closed.values().chain(self.finals.values()).flat_map(|state| &state.fds);
        (resources, postscripts, fds.chain(&self.sessions.1).map(AsFd::as_fd).collect())
    }

    pub(super) fn decode(
        registry: &Registry,
        [resources, postscripts]: [Vec<State>; 2],
        (bytes, fds): (Vec<u8>, Vec<OwnedFd>),
    ) -> io::Result<Self> {
        let mut fds = fds.into_iter();
        let mut decode = |states: Vec<State>| -> io::Result<HandoverStates> {
            let decode_one = |State(key, facts, count)| {
                let fds = take_fds(&mut fds, count)?;
                Ok((key.id(registry)?, HandoverState { facts, fds }))
            };
            states.into_iter().map(decode_one).collect()
        };
        let (closed, finals) = (decode(resources)?, decode(postscripts)?);
        Ok(Self { closed, finals, sessions: (bytes, fds.collect()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_version_1_sends_is_understood() {
        let manifest = r#"{"protocol":1,"pid":7,"state_dir":{"Unix":[47,115]},"has_lifeline":true,
            "control":{"path":{"Unix":[47,99]},"device":1,"inode":2,"group":3},"topology":{},
            "demo":[["blk","a"]],"resources":[{"id":["bdev","b"],"overlaps":true,"socket":null,
            "facts":null,"descriptors":1}]}"#;
        let manifest: Manifest = serde_json::from_str(manifest).unwrap();
        assert_eq!(manifest.state_dir, "/s");
        let id = manifest.resources[0].id.id(&resources::registry()).unwrap();
        assert_eq!(id.to_string(), "bdev.b");

        let paused = r#"{"postscripts":[[["bdev","b"],{"has_lock":true}]]}"#;
        let paused: Request = serde_json::from_str(paused).unwrap();
        assert!(matches!(paused.postscripts.as_deref(), Some([State(_, _, 0)])));
    }

    #[test]
    fn version_2_keeps_its_spelling() {
        const REQUESTS: &str = concat!(
            r#"[{"open":3,"resources":[[["pool","p"],null,0]],"postscripts":[[["bdev","b"],7,1]]},"#,
            r#"{"close":3},{"postscripts":[]},{}]"#
        );
        const ANSWERS: &str = concat!(
            r#"[{"hello":{"version":"1","protocols":[1,2]}},"working","prepared",{"opened":3},"#,
            r#"{"closed":{"stack":3,"error":"why","resources":[],"postscripts":[]}},"#,
            r#""ready","serving",{"failed":"why"}]"#
        );
        let requests: Vec<Request> = serde_json::from_str(REQUESTS).unwrap();
        assert_eq!(serde_json::to_string(&requests).unwrap(), REQUESTS);
        let answers: Vec<Progress> = serde_json::from_str(ANSWERS).unwrap();
        assert_eq!(serde_json::to_string(&answers).unwrap(), ANSWERS);
    }
}
