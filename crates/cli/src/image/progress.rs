//! A transfer's progress bar, and its way to be interrupted.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;

use crate::Failure;

const TEMPLATE: &str = "{wide_bar} {binary_bytes} of {binary_total_bytes}, {eta} left";

/// A progress bar, which is drawn only if standard error is a terminal.
pub(super) struct Progress {
    bar: ProgressBar,
    is_interrupted: Arc<AtomicBool>,
}

impl Progress {
    /// From here on, a signal lets the transfer clean up, and a second one ends the process.
    pub(super) fn start() -> Result<Self, Failure> {
        let is_interrupted = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            flag::register_conditional_shutdown(signal, 1, is_interrupted.clone())?;
            flag::register(signal, is_interrupted.clone())?;
        }
        let bar = ProgressBar::no_length().with_style(ProgressStyle::with_template(TEMPLATE)?);
        Ok(Self { bar: bar.with_finish(ProgressFinish::AndClear), is_interrupted })
    }

    pub(super) fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(Ordering::Relaxed)
    }

    pub(super) fn reach(&self, done: u64, total: u64) -> Result<(), Failure> {
        self.bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        match self.is_interrupted() {
            true => Err("interrupted, and nothing was kept".into()),
            false => Ok(()),
        }
    }
}
