//! Two kinds whose starts and stops fail or hang on demand, and an engine that runs them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use control_api::{Outcome, SectionInfo};
use engine::topology::value::Whole;
use engine::topology::{Id, Name, Problem, Section, Topology};
use engine::{
    ChangeOptions, Context, Declared, Engine, Kind, Registry, Request, ResourceSpec, Running,
    SectionKinds, StateDir, Use,
};
use parking_lot::{Condvar, Mutex};
use tempfile::TempDir;

/// Far longer than anything that is not stuck takes.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(50);

const DISK: Section = Section::new(&SectionInfo {
    key: "disk",
    about: "",
    rank: 0,
    is_device: false,
    stores_data: true,
});
const VM: Section = Section::new(&SectionInfo {
    key: "vm",
    about: "",
    rank: 1,
    is_device: true,
    stores_data: false,
});

engine::spec! {
    struct Fake {
        /// The disks that it writes, and cannot do without
        on: Vec<Name> = Vec::new(),
        /// The disks that it writes, and can do without
        optional: Vec<Name> = Vec::new(),
        /// The disks that it stands on, with any number of others
        shares: Vec<Name> = Vec::new(),
        /// A key that takes a restart
        version: Whole<0, 1000> = Whole(0),
        /// A key that changes while it runs
        tuning: Whole<0, 1000> = Whole(0),
    }
}

impl ResourceSpec for Fake {
    fn uses(&self) -> Vec<Use> {
        let needed = self.on.iter().map(|it| Use::whole("on", DISK.id(it)));
        let optional = self
            .optional
            .iter()
            .map(|it| Use { optional: true, ..Use::whole("optional", DISK.id(it)) });
        let shared = self.shares.iter().map(|it| Use::shared("shares", DISK.id(it)));
        needed.chain(optional).chain(shared).collect()
    }

    fn start(&self, cx: &Context) -> Result<Box<dyn Running>, Problem> {
        let host = cx.engine.shared::<Host>();
        host.act(format!("start {}", cx.id))?;
        cx.pin(self.version.0);
        assert!(host.state.lock().open.insert(cx.id.to_string() + &self.version.0.to_string()));
        Ok(Box::new(Open { host, id: cx.id.clone(), version: self.version.0 }))
    }

    fn live_keys(&self) -> &'static [&'static str] {
        &["tuning"]
    }

    fn update(&self, cx: &Context) -> Result<(), Problem> {
        cx.engine.shared::<Host>().act(format!("update {}", cx.id))
    }

    fn grow(&self, cx: &Context) -> Result<(), Problem> {
        cx.engine.shared::<Host>().state.lock().touched.insert(cx.id.to_string());
        Ok(())
    }
}

struct Open {
    host: Arc<Host>,
    id: Id,
    version: u32,
}

impl Running for Open {
    fn stop(self: Box<Self>) -> Result<(), Problem> {
        let stopped = self.host.act(format!("stop {}", self.id));
        self.host.state.lock().open.remove(&(self.id.to_string() + &self.version.to_string()));
        stopped
    }
}

#[derive(Default)]
struct HostState {
    /// Acts, such as `start disk.a`, that wait until they are released.
    hanging: BTreeSet<String>,
    /// Acts that fail, each with whether its cause may pass.
    failing: BTreeMap<String, bool>,
    begun: Vec<String>,
    done: Vec<String>,
    touched: BTreeSet<String>,
    open: BTreeSet<String>,
}

/// What the fake resources act on.
#[derive(Default)]
pub(crate) struct Host {
    state: Mutex<HostState>,
    changed: Condvar,
}

impl Host {
    fn act(&self, act: String) -> Result<(), Problem> {
        let mut state = self.state.lock();
        state.touched.extend(act.split(' ').nth(1).map(str::to_owned));
        state.begun.push(act.clone());
        self.changed.notify_all();
        self.changed.wait_while(&mut state, |state| state.hanging.contains(&act));
        if let Some(&may_pass) = state.failing.get(&act) {
            return Err(Problem { may_pass, ..Problem::new("it is broken", "repair it") });
        }
        state.done.push(act);
        self.changed.notify_all();
        Ok(())
    }

    pub(crate) fn hang(&self, act: &str) {
        self.state.lock().hanging.insert(act.into());
    }

    pub(crate) fn fail(&self, act: &str, may_pass: bool) {
        self.state.lock().failing.insert(act.into(), may_pass);
    }

    /// Has an act that hangs fail.
    pub(crate) fn release_to_fail(&self, act: &str) {
        self.fail(act, false);
        self.state.lock().hanging.remove(act);
        self.changed.notify_all();
    }

    /// Lets every act succeed.
    pub(crate) fn repair(&self) {
        let mut state = self.state.lock();
        (state.hanging, state.failing) = Default::default();
        self.changed.notify_all();
    }

    pub(crate) fn await_begun(&self, act: &str) {
        wait_until(act, || self.attempts(act) > 0);
    }

    pub(crate) fn await_done(&self, act: &str) {
        wait_until(act, || self.state.lock().done.iter().any(|it| it == act));
    }

    pub(crate) fn attempts(&self, act: &str) -> usize {
        self.state.lock().begun.iter().filter(|it| *it == act).count()
    }

    /// The acts that have succeeded since the last call.
    pub(crate) fn take_done(&self) -> Vec<String> {
        let mut state = self.state.lock();
        state.begun.clear();
        std::mem::take(&mut state.done)
    }

    /// The resources that have been called since the last call.
    pub(crate) fn take_touched(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().touched).into_iter().collect()
    }

    pub(crate) fn open_count(&self) -> usize {
        self.state.lock().open.len()
    }
}

pub(crate) fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

fn registry() -> Registry {
    Registry::default()
        .with_section(SectionKinds::new(DISK, [Kind::only::<Fake>()]))
        .with_section(SectionKinds::new(VM, [Kind::only::<Fake>()]))
}

pub(crate) fn topology(text: &str) -> Topology {
    Topology::read(&registry(), &toml::from_str(text).unwrap(), None).unwrap()
}

pub(crate) fn id(text: &str) -> Id {
    let (section, name) = text.split_once('.').unwrap();
    registry().section(section).unwrap().id(&Name::new(name).unwrap())
}

pub(crate) fn apply(text: &str) -> Request {
    Request::Apply { topology: topology(text), prune: false }
}

pub(crate) fn delete(resource: &str) -> Request {
    Request::Delete { id: id(resource), kind: None }
}

pub(crate) struct Rig {
    pub(crate) engine: Arc<Engine>,
    pub(crate) host: Arc<Host>,
    pub(crate) dir: TempDir,
}

impl Rig {
    /// An engine that has `text` as its saved state, and has started none of it.
    pub(crate) fn declaring(text: &str) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let declared = Declared { topology: topology(text), ..Declared::default() };
        let engine =
            Engine::new(StateDir::lock(dir.path()).unwrap(), declared, registry()).unwrap();
        Self { host: engine.shared(), engine, dir }
    }

    pub(crate) fn running(text: &str) -> Self {
        let rig = Self::declaring("");
        rig.change(apply(text)).unwrap();
        rig.host.take_done();
        rig.host.take_touched();
        rig
    }

    /// Stops the engine, and opens another on its state directory.
    pub(crate) fn reopen(self) -> Self {
        self.engine.stop().unwrap();
        drop(self.engine);
        let engine = Engine::open(self.dir.path(), registry()).unwrap();
        Self { host: engine.shared(), engine, dir: self.dir }
    }

    pub(crate) fn change(&self, request: Request) -> Result<Outcome, String> {
        self.engine.change(request, ChangeOptions::default()).map_err(|error| error.to_string())
    }

    pub(crate) fn change_in_background(
        &self,
        request: Request,
    ) -> JoinHandle<Result<Outcome, String>> {
        let engine = self.engine.clone();
        thread::spawn(move || {
            engine.change(request, ChangeOptions::default()).map_err(|it| it.to_string())
        })
    }

    pub(crate) fn saved(&self) -> Topology {
        StateDir::load_from(self.dir.path(), &registry()).unwrap().unwrap_or_default()
    }

    pub(crate) fn is_running(&self, resource: &str) -> bool {
        self.engine.instance(&id(resource)).is_some()
    }

    pub(crate) fn await_running(&self, resource: &str) {
        wait_until(resource, || self.is_running(resource));
    }

    /// A member of a resource's entry in `status`, as a client gets it.
    pub(crate) fn status(&self, resource: &str, member: &str) -> String {
        let (section, name) = resource.split_once('.').unwrap();
        let status = serde_json::to_value(self.engine.status()).unwrap();
        status[section][name][member].as_str().unwrap_or_default().to_owned()
    }
}
