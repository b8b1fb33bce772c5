//! The executor's promises, with io_uring and without.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::task::{Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use executor::{
    Activity, Core, Executor, FileOp, IoQueue, PollMode, Poller, SchedulingGroup, Watch,
};
use futures_channel::oneshot;

fn both(mode: PollMode) -> [Executor; 2] {
    [Executor::new(mode).unwrap(), Executor::without_io_uring(mode).unwrap()]
}

/// What a test and its poller share.
#[derive(Default)]
struct Probe {
    work: Cell<u32>,
    polls: Cell<u32>,
    parked: Cell<bool>,
    /// Work that turns up just as the poller parks.
    late_work: Cell<u32>,
    waker: RefCell<Option<Waker>>,
}

struct Probed(Rc<Probe>);

impl Poller for Probed {
    fn poll(&mut self) -> Activity {
        assert!(!self.0.parked.get());
        self.0.polls.update(|polls| polls + 1);
        let work = self.0.work.replace(self.0.work.get().saturating_sub(1));
        if work > 0 { Activity::Worked } else { Activity::Idle }
    }

    fn park(&mut self) -> bool {
        self.0.parked.set(true);
        self.0.work.set(self.0.late_work.take());
        self.0.work.get() == 0
    }

    fn unpark(&mut self) {
        self.0.parked.set(false);
    }
}

fn probe(executor: &Executor, work: u32) -> Rc<Probe> {
    member(executor, &SchedulingGroup::default(), work)
}

fn member(executor: &Executor, group: &SchedulingGroup, work: u32) -> Rc<Probe> {
    let probe = Rc::new(Probe { work: work.into(), ..Probe::default() });
    let build = |waker: &Waker| {
        probe.waker.replace(Some(waker.clone()));
        Ok::<_, ()>(Probed(probe.clone()))
    };
    executor.local().spawn_poller(group, build).unwrap();
    probe
}

fn turn_until(executor: &mut Executor, done: impl Fn() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        executor.turn();
    }
}

#[test]
fn busy_pollers_get_one_go_each_and_a_parked_one_none_until_woken() {
    for mut executor in both(PollMode::Adaptive) {
        let [a, b, idle] = [u32::MAX, u32::MAX, 0].map(|work| probe(&executor, work));
        turn_until(&mut executor, || idle.parked.get());
        let polls = idle.polls.get();
        (0..1000).for_each(|_| assert!(executor.turn()));
        assert_eq!((a.polls.get(), idle.polls.get()), (b.polls.get(), polls));

        idle.work.set(1);
        idle.waker.take().unwrap().wake();
        executor.turn();
        assert_eq!(idle.work.get(), 0);
    }
}

#[test]
fn a_group_gets_one_pollers_share_split_among_its_busy_members() {
    let (mut executor, group) =
        (Executor::new(PollMode::Busy).unwrap(), SchedulingGroup::default());
    let alone = probe(&executor, u32::MAX);
    let members = [u32::MAX, u32::MAX, u32::MAX, 0].map(|work| member(&executor, &group, work));
    (0..20).for_each(|_| _ = executor.turn());
    let all = || [&alone].into_iter().chain(&members).map(|probe| probe.work.get());
    let before: Vec<_> = all().collect();
    (0..300).for_each(|_| _ = executor.turn());
    let worked: Vec<_> = before.iter().zip(all()).map(|(before, now)| before - now).collect();
    assert_eq!(worked, [300, 100, 100, 100, 0]);
}

#[test]
fn work_that_arrives_while_parking_is_done_without_a_wake_up() {
    let mut executor = Executor::new(PollMode::Adaptive).unwrap();
    let poller = probe(&executor, 0);
    poller.late_work.set(3);
    turn_until(&mut executor, || poller.parked.get());
    assert_eq!((poller.late_work.get(), poller.work.get()), (0, 0));
}

#[test]
fn a_poller_that_gives_way_parks_at_its_first_idle_poll() {
    struct Polite(Probed, executor::Local);
    impl Poller for Polite {
        fn poll(&mut self) -> Activity {
            self.1.give_way();
            self.0.poll()
        }
        fn park(&mut self) -> bool {
            self.0.park()
        }
        fn unpark(&mut self) {
            self.0.unpark();
        }
    }
    let mut executor = Executor::new(PollMode::Adaptive).unwrap();
    let own = Rc::new(Probe { work: 2.into(), ..Probe::default() });
    let build = |_: &Waker| Ok::<_, ()>(Polite(Probed(own.clone()), executor.local().clone()));
    executor.local().spawn_poller(&SchedulingGroup::default(), build).unwrap();
    (0..5).for_each(|_| _ = executor.turn());
    assert_eq!((own.polls.get(), own.parked.get()), (3, true));
}

#[test]
fn busy_mode_unparks_and_never_parks() {
    let mut executor = Executor::new(PollMode::Adaptive).unwrap();
    let poller = probe(&executor, 0);
    turn_until(&mut executor, || poller.parked.get());
    executor.local().handle().set_mode(PollMode::Busy);
    turn_until(&mut executor, || !poller.parked.get());
    thread::sleep(Duration::from_millis(2));
    let polls = poller.polls.get();
    (0..100).for_each(|_| _ = executor.turn());
    assert_eq!(poller.polls.get(), polls + 100);
}

#[test]
fn no_wake_up_from_another_thread_is_lost() {
    for mut executor in both(PollMode::Adaptive) {
        let (requests, inbox) = mpsc::channel::<oneshot::Sender<u32>>();
        let echo = thread::spawn(move || inbox.iter().for_each(|reply| reply.send(1).unwrap()));
        let total = executor.block_on(async move {
            let mut total = 0;
            for _ in 0..5000 {
                let (reply, answer) = oneshot::channel();
                requests.send(reply).unwrap();
                total += answer.await.unwrap();
            }
            total
        });
        echo.join().unwrap();
        assert_eq!(total, 5000);
        assert!(executor.local().handle().sleeps() > 0);
    }
}

#[test]
fn timers_wake_a_sleeping_executor_and_never_end_early() {
    for mut executor in both(PollMode::Adaptive) {
        let (local, start) = (executor.local().clone(), Instant::now());
        let order = Rc::new(RefCell::new(Vec::new()));
        for millis in [1, 5, 9] {
            let (nap, order) = (local.sleep(Duration::from_millis(millis)), order.clone());
            local.spawn(async move {
                nap.await;
                assert!(start.elapsed() >= Duration::from_millis(millis));
                order.borrow_mut().push(millis);
            });
        }
        local.spawn(local.sleep(Duration::MAX));
        while order.borrow().len() < 3 {
            executor.wait(None);
            executor.turn();
        }
        let mut order = order.take();
        // Timers that are all due when the thread next runs may end in one turn, in any order.
        order.sort_unstable();
        assert_eq!(order, [1, 5, 9]);
    }
}

#[test]
fn a_socket_wakes_its_task_while_the_core_spins_and_while_it_sleeps() {
    for spinning in [false, true] {
        for mut executor in both(PollMode::Adaptive) {
            probe(&executor, if spinning { u32::MAX } else { 0 });
            let (ours, mut theirs) = UnixStream::pair().unwrap();
            ours.set_nonblocking(true).unwrap();
            let socket = Watch::socket(executor.local(), ours).unwrap();
            let peer = thread::spawn(move || {
                for byte in 0..100 {
                    theirs.write_all(&[byte]).unwrap();
                    theirs.read_exact(&mut [0]).unwrap();
                }
            });
            let received = executor.block_on(async move {
                let (mut received, mut byte) = (Vec::new(), [0]);
                while socket.retry(|mut socket| socket.read(&mut byte)).await.unwrap() == 1 {
                    received.extend(byte);
                    socket.retry(|mut socket| socket.write(&byte)).await.unwrap();
                }
                received
            });
            peer.join().unwrap();
            assert_eq!(received, (0..100).collect::<Vec<_>>());
        }
    }
}

/// One buffer that is never freed, and its list.
fn leaked(bytes: Vec<u8>) -> *const [libc::iovec] {
    let bytes = bytes.leak();
    vec![libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() }].leak()
}

#[test]
fn more_operations_than_the_ring_holds_each_complete_once() {
    const COUNT: u32 = 6000;
    for mut executor in both(PollMode::Adaptive) {
        let (file, local) = (Arc::new(tempfile::tempfile().unwrap()), executor.local().clone());
        let written = file.clone();
        let mut results = executor.block_on(async move {
            let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
            let mut queue = IoQueue::new(&local, file, 8, &waker);
            for tag in 0..COUNT {
                let (offset, buffers) = (4 * u64::from(tag), leaked(tag.to_le_bytes().into()));
                // SAFETY: the buffer lives for ever.
                unsafe { queue.submit(FileOp::Write { offset, buffers }, tag) };
            }
            // SAFETY: it has no buffer.
            unsafe { queue.submit(FileOp::Discard { offset: 0, len: 512 }, COUNT) };
            let mut results = Vec::new();
            for _ in 0..=COUNT {
                let (tag, result) =
                    poll_fn(|_| queue.pop().map_or(Poll::Pending, Poll::Ready)).await;
                results.push((tag, result.map_err(|error| error.raw_os_error())));
            }
            results
        });
        results.sort_unstable();
        assert_eq!(results.pop(), Some((COUNT, Err(Some(libc::ENOTTY)))));
        assert_eq!(results, (0..COUNT).map(|tag| (tag, Ok(4))).collect::<Vec<_>>());
        let mut bytes = vec![0; 4 * COUNT as usize];
        written.read_exact_at(&mut bytes, 0).unwrap();
        assert_eq!(bytes, (0..COUNT).flat_map(u32::to_le_bytes).collect::<Vec<_>>());
    }
}

#[test]
fn serial_changes_are_made_in_order_and_each_completes_once() {
    const COUNT: u32 = 1000;
    for mut executor in both(PollMode::Adaptive) {
        let (file, local) = (Arc::new(tempfile::tempfile().unwrap()), executor.local().clone());
        let written = file.clone();
        let results = executor.block_on(async move {
            let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
            let mut queue = IoQueue::new(&local, file, 8, &waker);
            for tag in 0..COUNT {
                let (offset, buffers) =
                    (4 * u64::from(tag % 100), leaked(tag.to_le_bytes().into()));
                // SAFETY: the buffer lives for ever.
                unsafe { queue.submit_serial(FileOp::Write { offset, buffers }, tag, tag == 7) };
            }
            let mut results = Vec::new();
            poll_fn(|_| {
                results.extend(std::iter::from_fn(|| queue.pop()).map(|(tag, it)| (tag, it.ok())));
                queue.end_poll();
                if results.len() < COUNT as usize { Poll::Pending } else { Poll::Ready(()) }
            })
            .await;
            results
        });
        assert_eq!(results, (0..COUNT).map(|tag| (tag, Some(4))).collect::<Vec<_>>());
        let mut bytes = vec![0; 400];
        written.read_exact_at(&mut bytes, 0).unwrap();
        assert_eq!(bytes, (COUNT - 100..COUNT).flat_map(u32::to_le_bytes).collect::<Vec<_>>());
    }
}

#[test]
fn dropping_a_queue_finishes_its_operations_and_lets_go_of_the_file() {
    for executor in both(PollMode::Adaptive) {
        let file = Arc::new(tempfile::tempfile().unwrap());
        let mut queue = IoQueue::new(executor.local(), file.clone(), 1, Waker::noop());
        let write = FileOp::Write { offset: 0, buffers: leaked(vec![7; 1 << 20]) };
        // SAFETY: the buffer lives for ever.
        unsafe { queue.submit(write, 0) };
        for nth in 1..4 {
            let write = FileOp::Write { offset: nth << 20, buffers: leaked(vec![7; 1 << 20]) };
            // SAFETY: the buffer lives for ever.
            unsafe { queue.submit_serial(write, 1, false) };
        }
        drop(queue);
        assert_eq!((file.metadata().unwrap().len(), Arc::strong_count(&file)), (4 << 20, 1));
    }
}

#[test]
fn the_queues_of_one_file_share_its_threads_and_a_hung_call_holds_up_no_file() {
    let (release, hang) = mpsc::channel::<()>();
    executor::run_on_io_thread(move || _ = hang.recv());
    let mut executor = Executor::without_io_uring(PollMode::Adaptive).unwrap();
    let (file, local) = (Arc::new(tempfile::tempfile().unwrap()), executor.local().clone());
    executor.block_on(async move {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        let mut queues = [(); 100].map(|()| IoQueue::new(&local, file.clone(), 16, &waker));
        for queue in &mut queues {
            // SAFETY: a sync has no buffer.
            (0..16).for_each(|tag| unsafe { queue.submit(FileOp::Sync, tag) });
        }
        let tasks = std::fs::read_dir("/proc/self/task").unwrap().flatten();
        let names = tasks.filter_map(|task| std::fs::read(task.path().join("comm")).ok());
        // The other tests use the same pool.
        assert!(names.filter(|name| name == b"file-io\n").count() <= 64);
        for queue in &mut queues {
            for _ in 0..16 {
                poll_fn(|_| queue.pop().map_or(Poll::Pending, Poll::Ready)).await.1.unwrap();
            }
        }
    });
    drop(release);
}

#[test]
fn a_core_is_pinned_and_drops_its_work_when_it_ends() {
    let cpu = *executor::allowed_cpus().unwrap().last().unwrap();
    assert!(executor::usable_cpus().unwrap().contains(&cpu));
    let core = Core::spawn("test", Some(cpu), PollMode::Busy).unwrap();
    let (sender, receiver) = mpsc::channel();
    core.handle().send(move |local| {
        sender.send(std::fs::read_to_string("/proc/thread-self/status").unwrap()).unwrap();
        let for_ever = local.sleep(Duration::MAX);
        local.spawn(async move {
            for_ever.await;
            drop(sender);
        });
    });
    assert!(receiver.recv().unwrap().contains(&format!("Cpus_allowed_list:\t{cpu}\n")));
    drop(core);
    assert_eq!(receiver.try_recv(), Err(mpsc::TryRecvError::Disconnected));

    let error = Core::spawn("test", Some(100_000), PollMode::Busy).unwrap_err();
    assert!(error.to_string().contains("CPU 100000"), "{error}");
}
