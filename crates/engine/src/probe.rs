//! Questions to a filesystem that may hang, such as NFS or FUSE with its server away.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::workers::{TICK, Task, Workers};

const TIMEOUT: Duration = Duration::from_secs(1);

/// Asks on another thread, and gives up after a second. Clones share what they have learnt.
#[derive(Clone)]
pub struct Probe {
    workers: Workers,
    /// For each filesystem that has left a question unanswered, what that question holds until it ends.
    unanswered: Arc<Mutex<HashMap<u64, std::sync::Weak<()>>>>,
}

impl Probe {
    pub(crate) fn new(workers: Workers) -> Self {
        Self { workers, unanswered: Arc::default() }
    }

    /// Runs `question`, which touches the filesystem whose `st_dev` is `filesystem`.
    ///
    /// Returns nothing if it takes too long or gets no thread, and at once while an earlier question
    /// to that filesystem is overdue. So a hung filesystem costs one wait and one thread.
    pub fn ask<T: Send + 'static>(
        &self,
        filesystem: u64,
        question: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        if self.is_overdue(filesystem) {
            return None;
        }
        let (sender, answer) = mpsc::channel();
        let token = Arc::new(());
        let in_progress = Arc::downgrade(&token);
        let task = Task::new(move || drop((sender.send(question()), token)));
        self.workers.submit_first(task.clone());
        let start = Instant::now();
        while start.elapsed() < TIMEOUT && self.workers.top_up() {
            if let Ok(answer) = answer.recv_timeout(TICK) {
                return Some(answer);
            }
        }
        if !task.cancel() {
            self.unanswered.lock().insert(filesystem, in_progress);
        }
        answer.try_recv().ok()
    }

    /// Whether an earlier question to this filesystem has timed out, and still has no answer.
    pub fn is_overdue(&self, filesystem: u64) -> bool {
        let mut unanswered = self.unanswered.lock();
        unanswered.retain(|_, question| question.strong_count() > 0);
        unanswered.contains_key(&filesystem)
    }
}
