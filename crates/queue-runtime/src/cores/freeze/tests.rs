use std::thread;

use executor::PollMode;
use futures_lite::future::block_on;

use super::*;
use RunState::{ReceiveOnly, Running, Stopped};

const LONG: Duration = Duration::from_secs(60);

fn cores() -> Cores {
    Cores::start(&executor::allowed_cpus().unwrap()[..1], PollMode::Adaptive).unwrap()
}

/// Registers `blk.NAME`, and returns the run states that it takes, its first one included. It
/// finishes no command until the sender of `storage` is dropped.
fn device_on(storage: Receiver<()>, cores: &Cores, name: &str) -> Receiver<RunState> {
    let ((log, states), (handle, mut commands)) = (mpsc::channel(), cores.register("blk", name));
    thread::spawn(move || {
        let (_handle, mut in_progress) = (handle, None);
        while log.send(commands.run_state()).is_ok() {
            let _ = storage.recv();
            drop(in_progress.take());
            in_progress = Some(block_on(commands.next()));
        }
    });
    states
}

fn device(cores: &Cores, name: &str) -> Receiver<RunState> {
    device_on(mpsc::channel().1, cores, name)
}

fn await_state(states: &Receiver<RunState>, wanted: RunState) {
    while states.recv_timeout(LONG).unwrap() != wanted {}
}

#[test]
fn a_device_runs_on_while_another_drains_slowly_and_then_stops_with_it() {
    let runs_on = || {
        let (cores, (hang, storage)) = (cores(), mpsc::channel());
        let (slow, quick) = (device_on(storage, &cores, "slow"), device(&cores, "quick"));
        thread::scope(|scope| {
            let freeze = scope.spawn(|| cores.freeze(LONG));
            await_state(&quick, ReceiveOnly);
            let has_run_on = quick.recv_timeout(LONG / 30) == Ok(Running);
            drop(hang);
            let _frozen = freeze.join().unwrap().unwrap();
            assert_eq!([&slow, &quick].map(|it| it.try_iter().last()), [Some(Stopped); 2]);
            has_run_on
        })
    };
    // On a busy machine the quick device may miss `STRAGGLER_TIMEOUT`, and count as slow too.
    assert!((0..30).any(|_| runs_on()));
}

#[test]
fn a_trial_drain_names_the_stuck_device_and_stops_none() {
    let (cores, (_hang, storage)) = (cores(), mpsc::channel());
    let (_stuck, quick) = (device_on(storage, &cores, "stuck"), device(&cores, "quick"));
    let error = cores.check_drain(Duration::from_millis(20)).unwrap_err();
    assert!(matches!(error, HandoverError::Busy(names) if names.contains(&"blk.stuck".into())));
    assert_eq!(Vec::from_iter(quick.iter().take(3)), [Running, ReceiveOnly, Running]);
}

#[test]
fn a_freeze_by_name_leaves_other_devices_alone_and_outlasts_another_freeze() {
    let cores = cores();
    let [chosen, other] = ["chosen", "other"].map(|name| device(&cores, name));
    let by_name = cores.freeze_devices(["blk.chosen", "blk.late"].map(String::from).into(), LONG);
    await_state(&chosen, Stopped);
    assert_eq!(device(&cores, "late").recv(), Ok(Stopped));
    assert_eq!((other.recv(), other.try_recv()), (Ok(Running), Err(TryRecvError::Empty)));

    drop(cores.freeze_devices(["blk.chosen", "blk.other"].map(String::from).into(), LONG).unwrap());
    await_state(&other, Stopped);
    await_state(&other, Running);
    assert_eq!(chosen.try_recv(), Err(TryRecvError::Empty));
    drop(by_name.unwrap());
    await_state(&chosen, Running);
}
