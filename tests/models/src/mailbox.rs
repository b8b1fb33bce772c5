//! An executor goes to sleep while one thread sends it a job and another wakes a task.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::always;

/// The eventfd. It orders nothing, so the mailbox must.
#[derive(Default)]
pub(crate) struct EventFd(AtomicU64);

impl EventFd {
    fn signal(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

pub(crate) use loom::sync::atomic::AtomicBool;

/// loom's mutex, with `parking_lot`'s interface.
#[derive(Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

pub(crate) struct PollMode;
pub(crate) struct Local;

impl Local {
    fn set_mode(&self, _: PollMode) {}
}

macro_rules! variant {
    ($name:ident) => {
        #[allow(dead_code, unreachable_pub, reason = "the model uses only a part")]
        mod $name {
            include!(concat!(env!("OUT_DIR"), "/mailbox_", stringify!($name), ".rs"));

            pub(super) fn all_mail_arrives() -> bool {
                let mailbox = Arc::new(Mailbox::new(EventFd::default(), None));
                let signal = Arc::new(Signal::new(0, mailbox.clone()));
                let handle = Handle(mailbox.clone());
                let mut senders = vec![
                    loom::thread::spawn(move || handle.send(|_| ())),
                    loom::thread::spawn(move || signal.wake()),
                ];
                let (mut arrived, mut is_stuck) = (0, false);
                while arrived < 2 && !is_stuck {
                    let mut mail = Mail::default();
                    if mailbox.has_mail() {
                        mailbox.collect(&mut mail);
                    }
                    arrived += mail.jobs.len() + mail.woken.len();
                    if arrived < 2 {
                        mailbox.sleep(|| {
                            let has_rung = || mailbox.eventfd.0.swap(0, Ordering::Relaxed) > 0;
                            while !is_stuck && !has_rung() {
                                is_stuck = senders.pop().map(|s| s.join().unwrap()).is_none();
                            }
                        });
                    }
                }
                senders.into_iter().for_each(|sender| sender.join().unwrap());
                arrived == 2
            }
        }
    };
}

variant!(real);
variant!(no_look);

#[test]
fn an_executor_never_sleeps_on_mail() {
    assert!(always(real::all_mail_arrives));
}

#[test]
fn without_its_second_look_an_executor_sleeps_on_mail() {
    assert!(!always(no_look::all_mail_arrives));
}
