//! The mechanism, on fake kinds of job. Most tests step the jobs by hand, at times of their choosing.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::task::{Context, Wake};

use control_api::job::JobState::{self, Cancelled, Done, Failed, Running, Stopping, Waiting};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::topology::{Name, Topology};
use crate::{ChangeOptions, Declared, Request, StateDir, fake};

/// What the fake jobs see of the world, and do to it.
#[derive(Default)]
struct World {
    error: Mutex<Option<Problem>>,
    clean_ups: AtomicU64,
    is_resyncing: AtomicBool,
    /// A job on the resource named `hung` blocks while a test holds this.
    storage: Mutex<()>,
}

/// Does up to 100 bytes in a step.
#[derive(Deserialize, Serialize)]
struct Copy(Progress);

impl Job for Copy {
    const KIND: &str = "copy";

    fn step(&mut self, cx: &JobContext) -> Result<Step, Problem> {
        let world = cx.engine.shared::<World>();
        drop((cx.resource.name.as_str() == "hung").then(|| world.storage.lock()));
        world.error.lock().clone().map_or(Ok(()), Err)?;
        self.0.done = self.0.total.min(self.0.done + cx.budget.min(100));
        Ok(if self.0.done == self.0.total { Step::Done } else { Step::Working(self.0) })
    }

    fn progress(&self) -> Progress {
        self.0
    }

    fn is_same_work(&self, running: &Self) -> bool {
        self.0.total == running.0.total
    }

    fn clean_up(&mut self, cx: &JobContext) -> Result<CleanUp, Problem> {
        cx.engine.shared::<World>().clean_ups.fetch_add(1, SeqCst);
        Ok(CleanUp::Stopped)
    }
}

/// Work that a resource begins by itself, and that cannot be cancelled.
#[derive(Deserialize, Serialize)]
struct Resync;

impl Job for Resync {
    const KIND: &str = "resync";

    fn step(&mut self, cx: &JobContext) -> Result<Step, Problem> {
        let watching = Step::Watching { progress: None, waits_for: None };
        Ok(if Self::discover(cx).is_empty() { Step::Done } else { watching })
    }

    fn is_same_work(&self, _: &Self) -> bool {
        true
    }

    fn check_cancel() -> Result<(), Problem> {
        Err(Problem::new("it is needed", "wait"))
    }

    fn discover(cx: &JobContext) -> Vec<(Option<String>, Self)> {
        Vec::from_iter(
            cx.engine.shared::<World>().is_resyncing.load(SeqCst).then_some((None, Self)),
        )
    }
}

struct Rig {
    engine: Arc<Engine>,
    folder: TempDir,
    disk: Id,
    now: Instant,
}

impl Rig {
    /// An engine with the resources `disk` and `hung`, whose jobs have no threads.
    fn open(folder: TempDir) -> Self {
        let registry =
            fake::registry().with_job(JobKind::of::<Copy>()).with_job(JobKind::of::<Resync>());
        let state = StateDir::lock(folder.path()).unwrap();
        let engine = Engine::new(state, Declared::default(), registry).unwrap();
        let ram = json!({ "kind": "ram", "size": "1M" });
        let json = json!({ "bdev": { "disk": ram, "hung": ram } });
        engine.apply(Topology::read(engine.registry(), &json, None).unwrap()).unwrap();
        let disk = engine.registry().section("bdev").unwrap().id(&Name::new("disk").unwrap());
        engine.jobs.0.activate(&engine, Instant::now());
        Self { engine, folder, disk, now: Instant::now() + Duration::from_secs(3600) }
    }

    fn new() -> Self {
        Self::open(tempfile::tempdir().unwrap())
    }

    /// Ends the engine with no last save, as a kill does, and starts another.
    fn restart(self) -> Self {
        drop(self.engine);
        Self::open(self.folder)
    }

    fn world(&self) -> Arc<World> {
        self.engine.shared()
    }

    fn copy(&self, total: u64, rate_limit: Option<u64>) -> JobId {
        let job = Copy(Progress { done: 0, total });
        self.engine.jobs.start(&self.disk, Some("part"), rate_limit, job).unwrap()
    }

    /// Gives the worker of `disk` a turn every 50 ms.
    fn run(&mut self, millis: u64) {
        for _ in 0..millis / 50 {
            self.now += Duration::from_millis(50);
            self.engine.jobs.0.turn(&self.engine, &self.disk, &|| self.now);
        }
    }

    fn info(&self, id: JobId) -> JobInfo {
        self.engine.jobs.0.table.lock().entries[&id].info(self.now)
    }

    fn state(&self, id: JobId) -> (JobState, Option<String>) {
        (self.info(id).state, self.info(id).reason)
    }
}

#[derive(Default)]
struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn a_job_keeps_to_its_rate_limit_and_tells_its_speed_and_time_left() {
    let mut rig = Rig::new();
    let id = rig.copy(10_000, Some(500));
    assert_eq!((rig.info(id).total_bytes, rig.info(id).seconds_left), (10_000, None));
    rig.run(12_000);
    let info = rig.info(id);
    assert!((6000..=6100).contains(&info.done_bytes), "{info:?}");
    assert_eq!(
        (info.state, info.bytes_per_second, info.seconds_left),
        (Running, Some(500), Some(8))
    );
    assert_eq!(info.to_string(), "job 1 (copy of bdev.disk/part)");

    assert_eq!(rig.copy(10_000, None), id, "the same work is the same job, at the new rate");
    rig.run(2000);
    assert_eq!((rig.info(id).state, rig.info(id).percent), (Done, 100.0));
    assert_eq!(rig.world().clean_ups.load(SeqCst), 0);
}

#[test]
fn ids_outcomes_and_progress_last_across_a_restart_and_no_id_is_used_twice() {
    let mut rig = Rig::new();
    let (done, cancelled) = (rig.copy(100, None), rig.copy(9999, Some(10)));
    let slow = rig.copy(1000, Some(100));
    rig.engine.jobs.cancel(cancelled).unwrap();
    rig.run(7000);
    let mut rig = rig.restart();
    assert_eq!([done, cancelled, slow].map(|id| rig.info(id).state), [Done, Cancelled, Running]);
    assert!((400..=710).contains(&rig.info(slow).done_bytes), "{:?}", rig.info(slow));
    assert_eq!(rig.info(slow).rate_limit, Some(100));
    rig.run(7000);
    assert_eq!((rig.info(slow).state, rig.copy(100, None)), (Done, 4));

    std::fs::write(rig.folder.path().join(file::NAME), "{").unwrap();
    let rig = rig.restart();
    assert_eq!(rig.engine.jobs.list(), []);
    assert!(rig.copy(100, None) > 1_000_000, "ids go on above all that the lost file had");
}

#[test]
fn a_cancel_is_stored_at_once_and_the_job_cleans_up_once_even_after_a_restart() {
    let rig = Rig::new();
    let id = rig.copy(1000, None);
    assert_eq!(rig.engine.jobs.cancel(id).unwrap().state, Stopping);
    let mut rig = rig.restart();
    rig.run(1000);
    assert_eq!((rig.state(id), rig.world().clean_ups.load(SeqCst)), ((Cancelled, None), 1));
    assert_eq!(rig.info(id).done_bytes, 0);
    assert!(rig.engine.jobs.cancel(id).unwrap_err().message.contains("has ended: cancelled"));
    assert!(rig.engine.jobs.cancel(99).unwrap_err().message.contains("there is no job 99"));
}

#[test]
fn a_job_waits_out_an_error_that_may_pass_and_fails_on_any_other() {
    let mut rig = Rig::new();
    let id = rig.copy(10_000, None);
    *rig.world().error.lock() = Some(Problem { may_pass: true, ..Problem::from_error("away") });
    rig.run(1000);
    assert_eq!((rig.state(id), rig.info(id).seconds_left), ((Waiting, Some("away".into())), None));
    *rig.world().error.lock() = None;
    rig.run(1000);
    assert_eq!(rig.state(id), (Running, None));
    *rig.world().error.lock() = Some(Problem::from_error("broken"));
    rig.run(1000);
    assert_eq!(rig.state(id), (Failed, Some("broken".into())));
    assert_eq!(rig.world().clean_ups.load(SeqCst), 1);
}

#[test]
fn deleting_its_resource_cancels_a_job() {
    let mut rig = Rig::new();
    let id = rig.copy(10_000, Some(1));
    rig.run(500);
    let delete = Request::Delete { id: rig.disk.clone(), kind: None };
    rig.engine.change(delete, ChangeOptions::default()).unwrap();
    rig.run(500);
    assert_eq!(rig.state(id), (Cancelled, Some("bdev.disk was deleted".into())));
}

#[test]
fn work_that_a_resource_begins_becomes_one_job_and_frequent_jobs_crowd_out_no_others() {
    let mut rig = Rig::new();
    let watch = rig.engine.jobs.watch(&rig.disk);
    rig.world().is_resyncing.store(true, SeqCst);
    for _ in 0..2 {
        watch.notify();
        rig.run(500);
    }
    assert_eq!(Vec::from_iter(rig.engine.jobs.list().iter().map(|it| it.state)), [Running]);
    let refusal = rig.engine.jobs.cancel(1).unwrap_err().message;
    assert_eq!(refusal, "job 1 (resync of bdev.disk) cannot be cancelled: it is needed; wait");
    rig.world().is_resyncing.store(false, SeqCst);
    rig.run(500);

    for _ in 0..MAX_ENDED + 2 {
        rig.copy(1, None);
        rig.run(50);
    }
    let ids = Vec::from_iter(rig.engine.jobs.list().iter().map(|job| job.id));
    assert_eq!((ids.len(), &ids[..2]), (MAX_ENDED, &[1, 5][..]));
    assert!(rig.engine.jobs.get(2).unwrap_err().message.contains("job 2 has ended"));
}

#[test]
fn a_driver_keeps_a_cancelled_job_from_cleaning_up_and_may_still_finish_it() {
    let mut rig = Rig::new();
    let (engine, id) = (rig.engine.clone(), rig.copy(10_000, Some(1)));
    let driver = engine.jobs.drive(id).unwrap();
    engine.jobs.cancel(id).unwrap();
    assert!(engine.jobs.drive(id).is_err());
    rig.run(1000);
    driver.finish().unwrap();
    assert_eq!((rig.state(id), rig.world().clean_ups.load(SeqCst)), ((Done, None), 0));
}

#[test]
fn an_upgrade_pauses_jobs_and_one_that_succeeds_fails_their_waiters() {
    let mut rig = Rig::new();
    let (engine, flag) = (rig.engine.clone(), Arc::new(Flag::default()));
    let (short, long) = (rig.copy(100, None), rig.copy(10_000, Some(1)));
    let waker = Waker::from(flag.clone());
    let (mut cx, mut wait) = (Context::from_waker(&waker), pin!(engine.jobs.wait(short)));
    let mut upgrade = engine.session();
    upgrade.lock_all(Duration::ZERO).unwrap();
    rig.run(1000);
    assert!(wait.as_mut().poll(&mut cx).is_pending() && engine.jobs.cancel(long).is_err());
    drop(upgrade);
    rig.run(1000);
    assert!(flag.0.swap(false, SeqCst));
    assert!(matches!(wait.poll(&mut cx), Poll::Ready(Ok(JobInfo { state: Done, .. }))));

    let mut wait = pin!(engine.jobs.wait(long));
    assert!(wait.as_mut().poll(&mut cx).is_pending());
    engine.mark_handed_over();
    let Poll::Ready(Err(problem)) = wait.poll(&mut cx) else { panic!("the wait goes on") };
    assert!(flag.0.load(SeqCst) && problem.message.contains("job wait 2"), "{problem}");
}

#[test]
fn a_job_that_cannot_be_stored_is_refused() {
    let rig = Rig::new();
    std::fs::create_dir(rig.folder.path().join("jobs.json.new")).unwrap();
    let refused = rig.engine.jobs.start(&rig.disk, None, None, Copy(Progress::default()));
    assert!(refused.unwrap_err().message.contains("jobs.json"));
    assert_eq!(rig.engine.jobs.list(), []);
}

#[test]
fn a_job_whose_storage_hangs_delays_no_other_job_and_no_change() {
    let Rig { engine, disk, folder: _folder, .. } = Rig::new();
    assert!(engine.jobs.0.engine.set(Arc::downgrade(&engine)).is_ok());
    let (hung, world) = (disk.section.id(&Name::new("hung").unwrap()), engine.shared::<World>());
    let start =
        |resource| engine.jobs.start(resource, None, None, Copy(Progress { done: 0, total: 999 }));
    let state_at_end = |id| loop {
        match engine.jobs.get(id).unwrap().state {
            state if state.has_ended() => break state,
            _ => std::thread::sleep(Duration::from_millis(1)),
        }
    };
    let storage = world.storage.lock();
    let stuck = start(&hung).unwrap();
    assert_eq!(state_at_end(start(&disk).unwrap()), Done);
    engine
        .change(Request::Delete { id: hung.clone(), kind: None }, ChangeOptions::default())
        .unwrap();
    drop(storage);
    assert_eq!(state_at_end(stuck), Cancelled);
}
